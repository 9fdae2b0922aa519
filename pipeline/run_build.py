"""One build, from its settings to its manifest."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeline.execute import execute, usable_cores
from pipeline.runners import Places, choose_runner
from preshuffle import storage
from preshuffle.building.job import Job
from preshuffle.building.launch import launch, read_order, require_input
from preshuffle.building.rerun import lock_output
from preshuffle.building.settings import Settings
from preshuffle.building.tokenize import tokenize_task
from preshuffle.errors import plain_errors
from preshuffle.formats.manifest import Manifest, read_manifest
from preshuffle.running import publish


class Outcome(NamedTuple):
    manifest: Manifest | None
    already_built: bool = False


def run_build(settings: Settings, beam_args: Sequence[str]) -> Outcome:
    require_input(settings)
    runner = choose_runner(beam_args, _places(settings))
    with plain_errors(), contextlib.ExitStack() as stack:
        stack.enter_context(lock_output(settings.output))
        job = _launch(settings, runner.local)
        if isinstance(job, Manifest):
            return Outcome(job, already_built=True)
        if runner.local:
            stack.callback(publish.abandon, job)
        finished = execute(
            runner,
            job,
            lambda root: _graph(root, job),
            in_process=settings.workers == 1,
            head_start=(tokenize_task, read_order(job).tasks),
        )
        return Outcome(read_manifest(job.output) if finished else None)


def prepare_job(settings: Settings) -> Job | None:
    with lock_output(settings.output):
        job = _launch(settings, storage.is_local(settings.work_dir or settings.output))
    return job if isinstance(job, Job) else None


def _places(settings: Settings) -> Places:
    work = [settings.work_dir] if settings.work_dir else []
    return {"--output": [settings.output], "--work-dir": work, "--input": settings.input}


def _launch(settings: Settings, local: bool) -> Job | Manifest:
    return launch(settings, local=local, cores=usable_cores(local))


def _graph(root: Any, job: Job) -> None:
    import transforms

    root | transforms.TokenizeShards(job) | transforms.WriteDataset(job)
