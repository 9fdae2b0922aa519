"""The processes that run steps on this machine.

Beam's local runner can start processes too, but each imports Beam, and gets a fixed share of every
stage. These import only the library, and take the next element when they are free.
"""

import contextlib
import dataclasses
import gc
import itertools
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import loky
import pyarrow as pa
from loky.backend import get_context

from preshuffle.running.exchange import Delivery, Parcel, parking_note
from preshuffle.running.run import Progress, Run
from preshuffle.running.steps import Call, Step
from preshuffle.running.tasks import Task

Listener = Callable[[Progress], None]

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
_SECONDS_BETWEEN_REPORTS = 0.25
_pools: dict[str, "Pool"] = {}
# In a worker process: where its progress reports go.
_reports: Any = None


class Pool:
    """Serves the steps that Beam runs in the launcher's process, where none is ever retried.

    With a `size` of 0 there are no processes, and steps run in place.
    """

    def __init__(self, size: int, listener: Listener, reports: Any) -> None:
        self.size, self.listener = size, listener
        self.executor = new_executor(size, reports) if size else None
        self._begun: dict[Hashable, Future[list[Any]]] = {}

    def begin(self, call: Call, tasks: Iterable[Task]) -> None:
        """Starts on tasks that the graph will ask for, while Beam is still being imported."""
        for task in tasks if self.size else ():
            self._begun[call.step, task] = self.submit(call, task)

    def warm_up(self, job: Run) -> None:
        """Has the processes start and import the job's code, while Beam is being imported."""
        for _ in range(self.size):
            assert self.executor is not None
            self.executor.submit(id, job)

    def submit(self, call: Call, element: Any, *sides: Any) -> Future[list[Any]]:
        assert self.executor is not None
        begun = self._begun.pop((call.step, element), None) if isinstance(element, Task) else None
        return begun or self.executor.submit(_run_whole, call, element, *sides)

    def run(self, call: Call, elements: Iterable[Any]) -> Iterator[Any]:
        """Yields the step's outputs but its progress, in the order of the elements."""
        if self.size:
            results = (future.result() for future in [self.submit(call, e) for e in elements])
        else:
            results = (list(call(element, once=True)) for element in elements)
        return (each for outputs in results for each in outputs if not isinstance(each, Progress))


def usable_cores() -> int:
    return int(loky.cpu_count())


def find_pool(job: Run) -> Pool | None:
    """Returns the job's pool, if this is the process that started one."""
    return _pools.get(job.run_id)


@contextlib.contextmanager
def start_pool(job: Run, size: int, listener: Listener) -> Iterator[Pool]:
    """Runs `size` processes until the block ends, and relays their progress reports."""
    reports = get_context().SimpleQueue() if size else None
    pool = _pools[job.run_id] = Pool(size, listener, reports)
    relay = threading.Thread(target=_relay, args=(reports, listener), daemon=True)
    try:
        if reports:
            relay.start()
        yield pool
        if reports:
            reports.put(None)
            relay.join()
    finally:
        del _pools[job.run_id]
        if pool.executor:
            stop_executor(pool.executor)


def run_exchange(job: Run, elements: Iterable[Any], send: Step, receive: Step) -> Iterator[Any]:
    """Yields the results of a step on each element, then of another on the rows of each key.

    This is for a question asked of a dataset from Python, where there is no Beam.
    """
    job = dataclasses.replace(job, small=True)
    parking, parked = str(job.parking), Counter[Parcel]()
    with start_pool(job, job.workers * (job.workers > 1), lambda _: None) as pool:
        for output in pool.run(Call(job, send, parking), elements):
            if isinstance(output, Parcel):
                parked[output] += 1
            else:
                yield output
        groups = (Delivery(p.key, [parking_note(parking, p, n)]) for p, n in parked.items())
        yield from pool.run(Call(job, receive), groups)


def stop_executor(executor: loky.ProcessPoolExecutor) -> None:
    """Also waits for the thread that fed the workers, which frees their semaphores as it ends.

    If the interpreter exits in the middle of that, loky warns of a leak.
    """
    feeder = getattr(getattr(executor, "_call_queue", None), "_thread", None)
    executor.shutdown(kill_workers=True)
    if feeder:
        feeder.join(timeout=1)


def new_executor(workers: int, reports: Any = None) -> loky.ProcessPoolExecutor:
    """Starts processes that leave Ctrl-C to this one, and end when it does."""
    return loky.ProcessPoolExecutor(
        workers, initializer=_set_up_worker, initargs=(os.getpid(), reports), env=_ENVIRONMENT
    )


def _run_whole(call: Call, *arguments: Any) -> list[Any]:
    """Returns the step's outputs. Progress goes ahead, in lots, since each wakes the launcher."""
    outputs: list[Any] = []
    progress: list[Progress] = []
    due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
    for output in call(*arguments, once=True):
        (progress if isinstance(output, Progress) else outputs).append(output)
        if progress and time.monotonic() > due:
            _reports.put(progress)
            progress, due = [], time.monotonic() + _SECONDS_BETWEEN_REPORTS
    if progress:
        _reports.put(progress)
    return outputs


def _relay(reports: Any, listener: Listener) -> None:
    for report in itertools.chain.from_iterable(iter(reports.get, None)):
        listener(report)


def _set_up_worker(parent: int, reports: Any) -> None:
    global _reports
    _reports = reports
    # Ctrl-C reaches the whole process group; the parent alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    pa.set_cpu_count(1)
    _spare_pandas()
    # Imports make many objects and no garbage, and loky asks for full collections.
    gc.freeze()
    gc.set_threshold(50_000)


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
