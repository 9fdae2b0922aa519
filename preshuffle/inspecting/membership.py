"""Which documents the rows really hold."""

import os
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from preshuffle import storage
from preshuffle.arrays import column, with_columns
from preshuffle.formats.layout import DOCUMENTS_FOLDER, SPANS_FOLDER
from preshuffle.formats.manifest import read_manifest
from preshuffle.formats.provenance import DOCUMENTS_SCHEMA
from preshuffle.inspecting.tables import Provenance

SCHEMA = pa.schema([*DOCUMENTS_SCHEMA, ("written", pa.int64()), ("first_step", pa.int64())])
_NEVER = np.iinfo(np.int64).max


def membership(dataset: str | os.PathLike[str]) -> pa.RecordBatchReader:
    """Returns the rows of `documents/`, with what the dataset's rows hold of each document.

    `written` counts its tokens in them, each as often as it is there. `first_step` is the steps
    that a model has taken when it has first seen one of them, and null if none ever does.
    Takes 16 bytes of memory a document. Raises DataError if a table is damaged or missing.
    """
    root = storage.absolute(os.fspath(dataset))
    provenance = Provenance(root, manifest := read_manifest(root)).required()
    written = np.zeros(manifest.accounts.documents.listed, np.int64)
    first = np.full(len(written), _NEVER)
    for spans in provenance.scan(SPANS_FOLDER, ["split", "batch_idx", "document", "length"]):
        np.add.at(written, column(spans, "document"), column(spans, "length").astype(np.int64))
        # A file holds the spans of one split.
        if len(spans) and spans["split"][0].as_py() == "train":
            np.minimum.at(first, column(spans, "document"), column(spans, "batch_idx") + 1)

    def batches() -> Iterator[pa.RecordBatch]:
        for table in provenance.scan(DOCUMENTS_FOLDER):
            steps = first[numbers := column(table, "document")]
            steps = pa.array(steps, mask=steps == _NEVER)
            yield from with_columns(table, written=written[numbers], first_step=steps).to_batches()

    return pa.RecordBatchReader.from_batches(SCHEMA, batches())
