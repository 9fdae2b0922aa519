"""Runs the library's plain functions as Beam transforms."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, as_completed
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.pvalue import AsIter, AsSingleton, PCollection, TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from preshuffle.building.job import DatasetRun, Job
from preshuffle.errors import plain_errors
from preshuffle.running import progress
from preshuffle.running.exchange import Delivery, Parcel
from preshuffle.running.pool import Step, find_pool, run_step
from preshuffle.running.run import Run

# A dict of PCollections by name. Beam reads annotations, and warns about any it cannot check.
Inputs = Any
# What an Exchange emits on a cluster: a key and the bytes of its parcels.
INLINE_GROUP = beam.typehints.KV[int, beam.typehints.Iterable[bytes]]


class RunTransform(beam.PTransform):
    """A transform that serves the graph of any command."""

    def __init__(self, job: Run) -> None:
        super().__init__()
        self._job = job


class DatasetTransform(beam.PTransform):
    """A transform that serves any run that writes a dataset, whatever makes its spans."""

    def __init__(self, job: DatasetRun) -> None:
        super().__init__()
        if not isinstance(job, DatasetRun):
            raise TypeError(f"expected a job from pipeline.prepare, not {type(job).__name__}")
        self._job = job


class JobTransform(beam.PTransform):
    """A transform that is configured by a job from `pipeline.prepare`."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        if not isinstance(job, Job):
            raise TypeError(f"expected a job from pipeline.prepare, not {type(job).__name__}")
        self._job = job


class RunStep(RunTransform):
    """Calls `step(job, element, *sides)`, where each side holds one element.

    Emits the step's `parcels`, for an Exchange, apart from its other `results`.
    """

    def __init__(self, job: Run, step: Step, *sides: PCollection) -> None:
        super().__init__(job)
        self.label = _label(step)
        self._step = step
        self._sides = sides

    def expand(self, elements: PCollection) -> Inputs:
        function = _RunStepFn(self._job, self._step, elements.element_type == INLINE_GROUP)
        run = beam.ParDo(function, *map(AsSingleton, self._sides))
        outputs = elements | run.with_outputs("parcels", main="results")
        return {"parcels": outputs.parcels, "results": outputs.results}


class Summarize(RunTransform):
    """Emits one element, `function(job, all results, *sides)`, once every result is there."""

    def __init__(self, job: Run, function: Callable[..., Any], *sides: PCollection) -> None:
        super().__init__(job)
        self.label = _label(function)
        self._function = function
        self._sides = sides

    def expand(self, results: PCollection) -> PCollection:
        sides = [AsIter(results), *map(AsSingleton, self._sides)]
        return (
            results.pipeline | beam.Impulse() | beam.Map(_call, self._function, self._job, *sides)
        )


def _call(_: bytes, function: Callable[..., Any], *arguments: Any) -> Any:
    return run_summary(function, *arguments)


def run_summary(function: Callable[..., Any], *arguments: Any) -> Any:
    with plain_errors():
        return function(*arguments)


def _label(function: Callable[..., Any]) -> str:
    return function.__name__.title().replace("_", "")


class _RunStepFn(beam.DoFn):
    """Hands elements to the local pool if there is one, and otherwise runs the step in place."""

    def __init__(self, job: Run, step: Step, takes_groups: bool) -> None:
        self._job = job
        self._step = step
        self._takes_groups = takes_groups

    def start_bundle(self) -> None:
        self._pool = find_pool(self._job)
        self._running: set[Future[list[Any]]] = set()
        if not self._job.local:
            progress.listen(_count)

    def process(self, element: Any, *sides: Any) -> Iterator[Any]:
        if self._takes_groups:
            element = Delivery("inline", *element)
        with plain_errors():
            if self._pool:
                self._running.add(self._pool.submit(self._step, self._job, element, *sides))
            else:
                yield from _tagged(run_step(self._step, self._job, element, *sides), lambda x: x)

    def finish_bundle(self) -> Iterator[Any]:
        for future in as_completed(self._running):
            self._running.remove(future)
            with plain_errors():
                outputs = future.result()
            yield from _tagged(outputs, GlobalWindows.windowed_value)


def _tagged(outputs: Iterable[Any], wrap: Callable[[Any], Any]) -> Iterator[Any]:
    for output in outputs:
        is_parcel = isinstance(output, Parcel)
        yield TaggedOutput("parcels", wrap(tuple(output))) if is_parcel else wrap(output)


def _count(report: progress.Progress) -> None:
    Metrics.counter("preshuffle", f"{report.stage}_done").inc(report.done)
