"""Runs preshuffle from Python: `pipeline.build(pipeline.Settings(input=..., output=...))`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from preshuffle.building.settings import Settings

if TYPE_CHECKING:
    from preshuffle import Manifest
    from preshuffle.building.job import Job

__all__ = ["Settings", "build", "prepare"]


def build(settings: Settings, beam_args: Sequence[str] = ()) -> "Manifest | None":
    """Builds a dataset, as `preshuffle build` does, and returns its manifest.

    `beam_args` are Beam's own flags, such as `--runner=FlinkRunner`. If they only write a job file
    or a template, nothing has run yet and the result is None. Raises PreshuffleError.
    """
    from pipeline.run_build import run_build

    return run_build(settings, beam_args).manifest


def prepare(settings: Settings) -> "Job | None":
    """Checks the settings and returns a job for the `transforms`, to be run once.

    Returns None if the output already is the dataset asked for. If the work folder is a local
    path, the pipeline's workers must all be on this machine.
    """
    from pipeline.run_build import prepare_job

    return prepare_job(settings)
