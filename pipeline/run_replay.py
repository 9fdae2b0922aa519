"""One replay, from its settings to its manifest."""

import contextlib
from collections.abc import Sequence
from typing import Any

from pipeline.execute import execute, usable_cores
from pipeline.run_build import Outcome
from pipeline.runners import choose_runner
from preshuffle.building.rerun import lock_output
from preshuffle.errors import plain_errors
from preshuffle.formats.manifest import Manifest, read_manifest
from preshuffle.interop.replay.launch import Replay, launch_replay
from preshuffle.interop.replay.settings import ReplaySettings
from preshuffle.running import publish


def run_replay(settings: ReplaySettings, beam_args: Sequence[str]) -> Outcome:
    places = {
        "--output": [settings.output],
        "--work-dir": [settings.work_dir] if settings.work_dir else [],
        "--input": [settings.input],
        "--index-maps": [settings.index_maps] if settings.index_maps else [],
    }
    runner = choose_runner(beam_args, places)
    with plain_errors(), contextlib.ExitStack() as stack:
        stack.enter_context(lock_output(settings.output))
        job = launch_replay(settings, local=runner.local, cores=usable_cores(runner.local))
        if isinstance(job, Manifest):
            return Outcome(job, already_built=True)
        if runner.local:
            stack.callback(publish.abandon, job)
        finished = execute(runner, job, lambda root: _graph(root, job), in_process=job.workers == 1)
        return Outcome(read_manifest(job.output) if finished else None)


def _graph(root: Any, job: Replay) -> None:
    from transforms.replay import ReplayCorpus

    root | ReplayCorpus(job)
