"""Runs any command's graph, with a pool of processes if it runs on this machine."""

import contextlib
from collections.abc import Iterable

import loky

from pipeline.runners import Graph, Runner
from preshuffle.running.pool import Step, start_pool
from preshuffle.running.run import Run
from preshuffle.running.tasks import Task

# How many workers a cluster is planned for, unless --workers says.
_CLUSTER_CORES = 256


def usable_cores(local: bool) -> int:
    return int(loky.cpu_count()) if local else _CLUSTER_CORES


def execute(
    runner: Runner,
    run: Run,
    graph: Graph,
    *,
    in_process: bool = False,
    head_start: tuple[Step, Iterable[Task]] | None = None,
) -> bool:
    """Returns False if the graph was only written down, as a template or a job file.

    `head_start` is the graph's first step with its tasks, which the pool begins at once.
    """
    with contextlib.ExitStack() as stack:
        if runner.local and not in_process:
            pool = stack.enter_context(start_pool(run))
            if head_start:
                pool.begin(head_start[0], run, head_start[1])
        return runner.run(graph)
