"""Decides which documents go on, among records that share a range of content hashes."""

from collections import Counter

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle._arrays import Ints, column, expand, run_starts, with_columns


class Selection(msgspec.Struct, frozen=True, kw_only=True):
    """The accounts of one partition of the index."""

    kept: int
    tokens: int
    dropped: dict[str, int]


def select(index: pa.Table) -> tuple[pa.Table, Selection]:
    """Returns the documents that are kept, each with its `copy` number, and the accounts.

    `index` must hold every copy of each of its texts.
    """
    kept = index.filter(pc.is_null(index["dropped"]))
    order = np.lexsort([column(kept, name) for name in ("document", "hash_low", "hash_high")])
    kept = kept.take(order)
    kept = with_columns(kept, copy=_copy_numbers(kept))
    accounts = Selection(
        kept=len(kept),
        tokens=int(column(kept, "length").sum()),
        dropped=Counter(index["dropped"].drop_null().to_pylist()),
    )
    return kept, accounts


def _copy_numbers(by_hash: pa.Table) -> Ints:
    """Numbers identical texts 0, 1, 2..., so that each copy gets a shuffle key of its own."""
    starts = run_starts(column(by_hash, "hash_high"), column(by_hash, "hash_low"))
    return expand(np.diff(starts))[1]
