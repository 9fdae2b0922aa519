"""One replay, from its settings to its manifest."""

import contextlib
from collections.abc import Sequence
from typing import Any

from pipeline._build import Outcome
from pipeline._execute import execute, usable_cores
from pipeline._runners import choose_runner
from preshuffle._errors import plain_errors
from preshuffle._format.manifest import Manifest, read_manifest
from preshuffle._replaying.job import Replay
from preshuffle._replaying.launch import launch_replay
from preshuffle._replaying.settings import ReplaySettings
from preshuffle._work import publish
from preshuffle._work.rerun import lock_output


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
    from transforms._replay import ReplayCorpus

    root | ReplayCorpus(job)
