"""From text to the token store."""

from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PBegin, PCollection

from preshuffle.building.job import Job, size_in_bytes
from preshuffle.building.launch import read_order
from preshuffle.building.tokenize import tokenize_task, tokenize_texts
from transforms.steps import JobTransform, RunStep


class TokenizeShards(JobTransform):
    """Reads, splits, filters and tokenizes the job's input, and emits a receipt per task.

    The four are one step so that text never crosses a shuffle, and a rerun can skip them together.
    """

    def expand(self, root: PBegin) -> PCollection:
        tasks = root | beam.Impulse() | beam.FlatMap(_tasks, self._job) | beam.Reshuffle()
        return (tasks | RunStep(self._job, tokenize_task))["results"]


class TokenizeTexts(JobTransform):
    """Filters and tokenizes a PCollection of str, in place of TokenizeShards or beside it.

    A PCollection has no order, so the job must shuffle documents.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if not job.settings.shuffles_documents:
            raise ValueError("a PCollection has no order to keep; set shuffle to both or documents")

    def expand(self, texts: PCollection) -> PCollection:
        size = size_in_bytes(self._job.settings.block_size, self._job.local)
        blocks = texts | beam.BatchElements(size, size, element_size_fn=_weight)
        return (blocks | RunStep(self._job, tokenize_texts))["results"]


def _tasks(_: bytes, job: Job) -> list[Any]:
    return read_order(job).tasks


def _weight(text: str) -> int:
    return len(text) + 64
