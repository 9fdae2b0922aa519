"""Decides which documents go on, among records that share a range of content hashes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle.arrays import Ints, column, offsets, run_starts, with_columns
from preshuffle.formats.documents import drop, is_kept
from preshuffle.formats.order import keyed, salt
from preshuffle.planning.settings import SelectionSettings


def select(index: pa.Table, settings: SelectionSettings, special_tokens: int) -> pa.Table:
    """Takes records with their `copy` number. Drops more, and says whether each is `held_out`."""
    # A document from a .bin need not have the special tokens.
    own_tokens = np.maximum(column(index, "length") - special_tokens, 0)
    index = drop(index, own_tokens < settings.min_doc_tokens, "too_few_tokens")
    if settings.max_doc_tokens is not None:
        index = drop(index, own_tokens > settings.max_doc_tokens, "too_many_tokens")
    if settings.dedup == "exact":
        index = drop(index, column(index, "copy") > 0, "duplicate")
    draws = keyed(salt("validation"), column(index, "hash_high"), column(index, "hash_low"))
    held_out = draws >> np.uint64(11) < int(settings.validation_fraction * 2**53)
    if "seen" in index.column_names:
        # What earlier stages have done with a text stands.
        seen = column(index, "seen")
        held_out = np.where(seen == 0, held_out, seen < 0)
    return with_columns(index, held_out=held_out)


def source_numbers(index: pa.Table, names: list[str]) -> Ints:
    """Returns the position in `names` of each record's source, or -1."""
    found = pc.index_in(index["source"], pa.array(names, pa.string()))
    numbers: Ints = found.fill_null(-1).to_numpy().astype(np.int64)
    return numbers


def source_names(index: pa.Table) -> list[str]:
    return sorted(pc.unique(index["source"]).to_pylist())


def copy_numbers(index: pa.Table, sizes: Ints | None = None) -> Ints:
    """Numbers the kept copies of each text 0, 1, 2..., so that each gets a key of its own.

    Copies go by the name of their source. Within a source they are interchangeable, so the rows do
    not depend on the input order that decides between them. `index` must hold all copies of each of
    its texts, but a record may stand for as many as `sizes` says.
    """
    sources = source_numbers(index, source_names(index))
    high, low, kept = column(index, "hash_high"), column(index, "hash_low"), is_kept(index)
    order = np.argsort(high)
    # Most texts are unique, and the full sort is slow; it is left to those that share a hash.
    runs = np.diff(run_starts(high[order]))
    shared = order[np.repeat(runs > 1, runs) & kept[order]]
    keys = [values[shared] for values in (column(index, "document"), sources, low, high)]
    shared = shared[np.lexsort(keys)]
    copies = np.zeros(len(index), np.int64)
    before = offsets(np.ones_like(shared) if sizes is None else sizes[shared])
    starts = run_starts(high[shared], low[shared])
    copies[shared] = before[:-1] - np.repeat(before[starts[:-1]], np.diff(starts))
    return copies
