"""Runs a graph on this machine, with Beam's own engine."""

import contextlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pipeline.runners.base import Runner
from pipeline.runners.failures import gist, step_error
from preshuffle.errors import DataError, PreshuffleError, UsageError
from preshuffle.running.run import Run, temporary_folder

if TYPE_CHECKING:
    from transforms.steps import JobPipeline


class LocalRunner(Runner):
    """Uses the pool, unless a `--direct_*` flag asks for Beam's own way to run steps."""

    local = True

    def __init__(self, beam_args: Sequence[str]) -> None:
        self._beam_args = list(beam_args)
        self.pooled = not any(flag.replace("-", "_").startswith("__direct_") for flag in beam_args)
        self._in_processes = any(flag.endswith("multi_processing") for flag in beam_args)
        if self._in_processes and len(sys.executable.split()) > 1:
            raise UsageError(
                f"with --direct_running_mode multi_processing, Beam cannot start {sys.executable}, "
                "whose path has a space; leave the flag out, and set --workers"
            )

    def new_pipeline(self, job: Run) -> "JobPipeline":
        # Imported this late so that the pool can tokenize meanwhile.
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        from transforms.steps import JobPipeline, Options

        parallel = any(flag.endswith(("_processing", "_threading")) for flag in self._beam_args)
        defaults = [f"--direct_num_workers={job.workers if job.local else 0}"] * parallel
        # DirectRunner by name would first try to download Prism, then fall back to this engine.
        root = JobPipeline(FnApiRunner(), Options([*defaults, *self._beam_args]))
        root.parking, root.pooled = job.parking or temporary_folder(job.run_id), self.pooled
        return root

    def run(self, root: "JobPipeline") -> Any:
        with contextlib.ExitStack() as stack:
            # Beam would log a step's error with its traceback. The caller gets it instead.
            logger = logging.getLogger("apache_beam")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
            if self._in_processes and "PYTHONSAFEPATH" not in os.environ:
                # Keeps the user's own files in the current folder from shadowing our modules.
                os.environ["PYTHONSAFEPATH"] = "1"
                stack.callback(os.environ.pop, "PYTHONSAFEPATH")
            try:
                return root.submit()
            except PreshuffleError as error:
                raise type(error)(str(error).partition(" [while running ")[0]) from None
            except RuntimeError as error:
                # From another thread or process, Beam passes on only the traceback's text.
                if self.pooled:
                    raise
                raise step_error([str(error)]) or DataError(gist(str(error))) from None
