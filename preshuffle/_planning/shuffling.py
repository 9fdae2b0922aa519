"""Puts documents in stream order."""

import numpy as np
import pyarrow as pa

from preshuffle._arrays import column, with_columns
from preshuffle._planning.order import document_keys
from preshuffle._planning.settings import RowSettings

_TIE_BREAKERS = ("hash_high", "hash_low", "copy")


def add_keys(documents: pa.Table, settings: RowSettings, record_count: int) -> pa.Table:
    """Adds the 64-bit `key` by which the stream is sorted.

    Unshuffled, keys rise with the document number, stretched to fill the same range.
    """
    if settings.shuffles_documents:
        keys = document_keys(settings.seed, 0, *(column(documents, n) for n in _TIE_BREAKERS))
    else:
        step = np.uint64((2**64 - 1) // record_count)
        keys = column(documents, "document").astype(np.uint64) * step
    return with_columns(documents, key=keys)


def sort_by_key(documents: pa.Table) -> pa.Table:
    """Sorts by key. Among billions of documents some keys collide; content settles those."""
    keys = column(documents, "key")
    order = np.argsort(keys)
    if np.any(keys[order[1:]] == keys[order[:-1]]):
        order = np.lexsort([*(column(documents, n) for n in reversed(_TIE_BREAKERS)), keys])
    return documents.take(order)
