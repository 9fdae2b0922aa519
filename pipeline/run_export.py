"""One export, from its settings to its files."""

from collections.abc import Sequence
from typing import Any

from pipeline.execute import execute, usable_cores
from pipeline.runners import choose_runner
from preshuffle.errors import plain_errors
from preshuffle.interop.export.job import Export
from preshuffle.interop.export.settings import ExportSettings
from preshuffle.interop.export.steps import begin_export, prepare_export


def run_export(dataset: str, settings: ExportSettings, beam_args: Sequence[str]) -> Export | None:
    """Returns the finished export, or None if it was only written down for a later launch."""
    runner = choose_runner(beam_args, {"the dataset": [dataset], "--output": [settings.output]})
    with plain_errors():
        cores = usable_cores(runner.local)
        job = prepare_export(dataset, settings, local=runner.local, cores=cores)
        with begin_export(job):
            alone = job.workers == 1
            finished = execute(runner, job, lambda root: _graph(root, job), in_process=alone)
    return job if finished else None


def _graph(root: Any, job: Export) -> None:
    from transforms.export import ExportRows

    root | ExportRows(job)
