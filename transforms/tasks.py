"""The start of a graph that reads shards."""

from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PBegin, PCollection

from preshuffle.building.launch import read_order
from preshuffle.running.run import Run
from transforms.steps import RunTransform


class ListTasks(RunTransform):
    """Emits the tasks that the launcher wrote down, spread over the workers."""

    def expand(self, root: PBegin) -> PCollection:
        return root | beam.Impulse() | beam.FlatMap(_tasks, self._job) | beam.Reshuffle()


def _tasks(_: bytes, job: Run) -> list[Any]:
    return read_order(job).tasks
