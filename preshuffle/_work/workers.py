"""The processes that run steps on this machine.

Beam's local runner can start processes too, but each imports Beam, and gets a fixed share of every
stage. These import only the library, and take the next element when they are free.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import loky
import pyarrow as pa
from loky.backend import get_context

from preshuffle._work import progress
from preshuffle._work.exchange import Delivery, deliver
from preshuffle._work.job import Job
from preshuffle._work.tasks import Task

# Takes the job, an element (or a key and its rows) and any side inputs.
Step = Callable[..., Iterable[Any]]

_ENVIRONMENT = {
    # There is a process for each core already.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # loky would take a tokenizer's warm cache for a leak, and restart the process.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
    # Keeps the user's own files in the current folder from shadowing modules.
    "PYTHONSAFEPATH": "1",
}
_pools: dict[str, "Pool"] = {}


def run_step(step: Step, job: Job, element: Any, *sides: Any) -> Iterable[Any]:
    """Runs a step on one element, in this process."""
    if isinstance(element, Delivery):
        return deliver(job, element, lambda key, rows: step(job, key, rows, *sides))
    return step(job, element, *sides)


def _run_whole(*arguments: Any) -> list[Any]:
    return list(run_step(*arguments))


class Pool:
    def __init__(self, executor: loky.ProcessPoolExecutor) -> None:
        self._executor = executor
        self._begun: dict[Hashable, Future[list[Any]]] = {}

    def begin(self, step: Step, job: Job, tasks: Iterable[Task]) -> None:
        """Starts on tasks that the pipeline will ask for, while Beam is still being imported."""
        for task in tasks:
            self._begun[step, task] = self.submit(step, job, task)

    def submit(self, step: Step, job: Job, element: Any, *sides: Any) -> Future[list[Any]]:
        begun = self._begun.pop((step, element), None) if isinstance(element, Task) else None
        return begun or self._executor.submit(_run_whole, step, job, element, *sides)


def find_pool(job: Job) -> Pool | None:
    """Returns the job's pool, if this is the process that started one."""
    return _pools.get(job.run_id)


@contextlib.contextmanager
def start_pool(job: Job) -> Iterator[Pool]:
    """Runs `job.workers` processes until the block ends, and relays their progress reports."""
    reports = get_context().SimpleQueue()
    relay = threading.Thread(target=_relay, args=(reports,), daemon=True)
    relay.start()
    executor = loky.ProcessPoolExecutor(
        job.workers, initializer=_set_up_worker, initargs=(os.getpid(), reports), env=_ENVIRONMENT
    )
    _pools[job.run_id] = Pool(executor)
    try:
        yield _pools[job.run_id]
        reports.put(None)
        relay.join()
    finally:
        del _pools[job.run_id]
        executor.shutdown(kill_workers=True)


def _relay(reports: Any) -> None:
    for stage, done, found in iter(reports.get, None):
        progress.report(stage, done=done, found=found)


def _set_up_worker(parent: int, reports: Any) -> None:
    # Ctrl-C reaches the whole process group; the parent alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    progress.listen(reports.put)
    pa.set_cpu_count(1)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
