"""The processes that run steps on this machine.

Beam's local runner can start processes too, but each imports Beam, and gets a fixed share of every
stage. These import only the library, and take the next element when they are free.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import loky
import pyarrow as pa
from loky.backend import get_context

from preshuffle.running import progress
from preshuffle.running.exchange import Delivery, deliver
from preshuffle.running.run import Run
from preshuffle.running.tasks import Task

# Takes the job, an element (or a key and its rows) and any side inputs.
Step = Callable[..., Iterable[Any]]

_ENVIRONMENT = {
    # There is a process for each core already.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would hand each freed megabyte back, and fault it in again for the next lot of text.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    # loky would take a tokenizer's warm cache for a leak, and restart the process.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
    # Keeps the user's own files in the current folder from shadowing modules.
    "PYTHONSAFEPATH": "1",
}
_pools: dict[str, "Pool"] = {}


def run_step(step: Step, job: Run, element: Any, *sides: Any) -> Iterable[Any]:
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

    def begin(self, step: Step, job: Run, tasks: Iterable[Task]) -> None:
        """Starts on tasks that the pipeline will ask for, while Beam is still being imported."""
        for task in tasks:
            self._begun[step, task] = self.submit(step, job, task)

    def submit(self, step: Step, job: Run, element: Any, *sides: Any) -> Future[list[Any]]:
        begun = self._begun.pop((step, element), None) if isinstance(element, Task) else None
        return begun or self._executor.submit(_run_whole, step, job, element, *sides)


def find_pool(job: Run) -> Pool | None:
    """Returns the job's pool, if this is the process that started one."""
    return _pools.get(job.run_id)


@contextlib.contextmanager
def start_pool(job: Run) -> Iterator[Pool]:
    """Runs `job.workers` processes until the block ends, and relays their progress reports."""
    reports = get_context().SimpleQueue()
    relay = threading.Thread(target=_relay, args=(reports,), daemon=True)
    relay.start()
    executor = new_executor(job.workers, reports)
    _pools[job.run_id] = Pool(executor)
    try:
        yield _pools[job.run_id]
        reports.put(None)
        relay.join()
    finally:
        del _pools[job.run_id]
        executor.shutdown(kill_workers=True)


def new_executor(workers: int, reports: Any = None) -> loky.ProcessPoolExecutor:
    """Starts processes that leave Ctrl-C to this one, and end when it does."""
    return loky.ProcessPoolExecutor(
        workers, initializer=_set_up_worker, initargs=(os.getpid(), reports), env=_ENVIRONMENT
    )


def _relay(reports: Any) -> None:
    for stage, done, found in iter(reports.get, None):
        progress.report(stage, done=done, found=found)


def _set_up_worker(parent: int, reports: Any) -> None:
    # Ctrl-C reaches the whole process group; the parent alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    progress.listen(reports.put if reports else None)
    pa.set_cpu_count(1)
    _spare_pandas()


def _spare_pandas() -> None:
    """Arrow imports pandas, if installed, to make its first array: half a second and 50 MB.

    It asks only once, so pandas is hidden for that moment and stays usable in a user's filter.
    """
    hider = _PandasHider()
    sys.meta_path.insert(0, hider)
    pa.array([0])
    sys.meta_path.remove(hider)


class _PandasHider:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ImportError(name)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
