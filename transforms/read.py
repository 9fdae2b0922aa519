"""The transforms that begin a graph: from shards, from other records, or from a dataset."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PBegin, PCollection

from preshuffle.building import documents
from preshuffle.building.job import Job
from preshuffle.building.pretokenized import refuse_pairs
from preshuffle.formats.layout import Split
from preshuffle.loading.dataset import Dataset
from preshuffle.running.tasks import read_tasks
from transforms.documents import run_on_documents
from transforms.steps import JobTransform, SpreadTasks

_BATCHES_AT_ONCE = 16
_BYTES_IN_A_TABLE = 2**20


class ReadShards(JobTransform):
    """Emits the job's input as tables of documents, after any `map_function`.

    Each row carries its whole record, for MapDocuments. Without `whole_records`, only the fields
    that the settings name are read, which is faster.
    """

    def __init__(self, job: Job, *, whole_records: bool = True) -> None:
        super().__init__(job)
        refuse_pairs(job.settings, read_tasks(job).shards)
        self._step = functools.partial(documents.read_shards, whole_records=whole_records)

    def expand(self, root: PBegin) -> PCollection:
        return run_on_documents(self, self._job, self._step, root | SpreadTasks(self._job))


class ToDocuments(JobTransform):
    """Makes tables of documents from texts or dicts, as ReadShards does from a shard's records.

    An element may also be a pair of a file's name and either of those. A PCollection has no order,
    so the job must shuffle documents.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if not job.settings.shuffles_documents:
            raise ValueError("a PCollection has no order to keep; set shuffle to both or documents")

    def expand(self, records: PCollection) -> PCollection:
        size = min(_BYTES_IN_A_TABLE, self._job.block_bytes) or 1
        lists = records | beam.BatchElements(size, size, element_size_fn=documents.weigh_record)
        return run_on_documents(self, self._job, documents.collect_records, lists)


class ReadRows(beam.PTransform):
    """Emits each batch of a finished dataset as a table of `uid`, `batch_idx` and `token_ids`."""

    def __init__(self, path: str | os.PathLike[str], split: Split = "train") -> None:
        super().__init__()
        self._dataset = Dataset(path, split)

    def expand(self, root: PBegin) -> PCollection:
        segments = self._dataset._segments
        shares = root | beam.Impulse() | beam.FlatMap(_shares, segments.batches) | beam.Reshuffle()
        return shares | beam.FlatMap(_tables, segments)


def _shares(_: bytes, batches: range) -> Iterator[Any]:
    return (
        batches[first:][:_BATCHES_AT_ONCE] for first in range(0, len(batches), _BATCHES_AT_ONCE)
    )


def _tables(batches: Any, segments: Any) -> Iterator[Any]:
    return map(segments.table, batches)
