"""Makes the sketches by which near duplicates are found."""

from typing import Literal

import numpy as np
import pyarrow as pa

from preshuffle.arrays import Ints, Keys, as_lists
from preshuffle.filtering.words import WORD, Words, batches
from preshuffle.formats.sketches import SHINGLE_WORDS, SKETCH_SIZE, numbered

_HALF = np.uint64(32)
# Of a long text, about this many of the smallest hashes are sorted. Some will be repeats.
_WORTH_SORTING = 2 * SKETCH_SIZE


def sketch_texts(texts: list[str]) -> tuple[Ints, pa.Array]:
    """Returns each text's number of words, and its sketch, which is empty if it has none."""
    counts, found = np.zeros(len(texts), np.int64), [np.zeros(0, np.uint64)]
    for words, owners, final in batches(texts, SHINGLE_WORDS):
        counts[owners] += np.diff(words.bounds)
        counts[owners[0]] -= words.carried
        # Texts follow each other, so a part's owner is the first one plus its number.
        found.append(_sketch_parts(words, final) + (np.uint64(owners[0]) << _HALF))
    entries = _smallest(np.concatenate(found), kind="stable")
    lengths = np.bincount(_owners(entries), minlength=len(texts))
    return counts, as_lists(entries.astype(np.uint32), lengths)


def _sketch_parts(words: Words, final: list[bool]) -> Keys:
    """Returns the `numbered` hashes of each part's sketch."""
    (hashes, shingle), sizes = words.run_from_each(SHINGLE_WORDS * WORD), np.diff(words.bounds)
    hashes >>= _HALF
    entries = numbered(np.repeat(np.arange(len(sizes)), sizes), hashes)
    bounds = (2**32 * _WORTH_SORTING // np.maximum(sizes, 1)).view(np.uint64)
    found = _smallest(entries.compress(shingle & (hashes < np.repeat(bounds, sizes))))
    # A part that repeats itself much needs its larger hashes too.
    lacking = (np.bincount(_owners(found), minlength=len(sizes)) < SKETCH_SIZE) & (bounds < 2**32)
    rest = _smallest(entries[shingle & np.repeat(lacking, sizes)]) if lacking.any() else entries[:0]
    short = words.whole_texts(final, SHINGLE_WORDS * WORD)
    whole = words.hashes(words.bounds[short], words.bounds[short + 1]) >> _HALF
    return np.concatenate([found, rest, numbered(short, whole)])


def _owners(entries: Keys) -> Ints:
    return (entries >> _HALF).view(np.int64)


def _smallest(entries: Keys, kind: Literal["stable"] | None = None) -> Keys:
    """Takes `numbered` hashes. Returns those of each owner's sketch, in order."""
    entries = np.sort(entries, kind=kind)
    keep = np.ones(len(entries), bool)
    keep[1:] = entries[1:] != entries[:-1]
    entries = entries[keep]
    keep = np.ones(len(entries), bool)
    keep[SKETCH_SIZE:] = entries[SKETCH_SIZE:] ^ entries[:-SKETCH_SIZE] >= 2**32
    return entries[keep]
