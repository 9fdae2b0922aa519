"""Makes the sketches by which near duplicates are found.

Most texts are told apart by their runs of five words. Those that are not, because they are made of
symbols or of few distinct words, get further shingles and a sketch of another kind.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import pyarrow as pa

from preshuffle.arrays import Ints, Keys, as_lists, offsets, run_starts
from preshuffle.build.near.sketches import SHINGLE_WORDS, SKETCH_SIZE, Sketches, numbered
from preshuffle.build.near.symbols import depend_on_symbols, symbol_shingles
from preshuffle.filtering.words import WORD, Words, batches

_HALF = np.uint64(32)
# Of a long text, about this many of the smallest hashes are sorted. Some will be repeats.
_WORTH_SORTING = 2 * SKETCH_SIZE
# Where a run of five words is this common in a text, so many words in a row are a shingle too.
_COMMON, _LONG_SHINGLE_WORDS = 3, 20


def sketch_texts(texts: list[str]) -> tuple[Ints, pa.Array]:
    """Returns each text's number of words, and its sketch, which is empty if it has none."""
    # One character beyond ASCII would slow down all the texts that are handled with it.
    order = np.argsort([text.isascii() for text in texts], kind="stable")
    counts, sketches = _sketch([texts[n] for n in order.tolist()])
    return counts[back := np.argsort(order)], sketches.take(back)


def _sketch(texts: list[str]) -> tuple[Ints, pa.Array]:
    counts, entries = _sketch_words(texts)
    symbolic = np.flatnonzero(depend_on_symbols(texts, counts))
    repetitive = np.flatnonzero(_repeat_themselves(entries, counts))
    further = np.concatenate(
        [
            _sketch_further(symbolic, symbol_shingles([texts[n] for n in symbolic])),
            _sketch_further(repetitive, _long_shingles([texts[n] for n in repetitive])),
        ]
    )
    if len(further):
        detailed = np.zeros(len(texts), bool)
        detailed[_owners(further)] = True
        plain = ~detailed[_owners(entries)]
        # With its last bit flipped, a value is in no plain sketch of a similar text.
        flipped = np.sort(_smallest(np.append(entries[~plain], further)) ^ np.uint64(1))
        entries = np.sort(np.append(entries[plain], flipped), kind="stable")
    lengths = np.bincount(_owners(entries), minlength=len(texts))
    return counts, as_lists(entries.astype(np.uint32), lengths)


def _sketch_words(texts: list[str]) -> tuple[Ints, Keys]:
    """Returns each text's number of words, and the `numbered` sketch of its runs of words."""
    counts, found = np.zeros(len(texts), np.int64), [np.zeros(0, np.uint64)]
    for words, owners, final in batches(texts, SHINGLE_WORDS):
        counts[owners] += np.diff(words.bounds)
        counts[owners[0]] -= words.carried
        # Texts follow each other, so a part's owner is the first one plus its number.
        found.append(_sketch_parts(words, final) + (np.uint64(owners[0]) << _HALF))
    return counts, _smallest(np.concatenate(found), kind="stable")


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


def _repeat_themselves(entries: Keys, counts: Ints) -> np.ndarray:
    """Says which texts have under half the shingles they could, by their sketch.

    If the sketch holds them all, they are so few that chance matters, and the bound is 3/4.
    """
    lengths = np.diff(
        np.searchsorted(entries, np.arange(len(counts) + 1, dtype=np.uint64) << _HALF)
    )
    distinct, rows = np.zeros(len(counts), np.int64), np.flatnonzero(lengths)
    sketches = Sketches(entries.astype(np.uint32), offsets(lengths)[:-1], lengths)
    distinct[rows] = sketches.take(rows).shingles()
    quarters = np.where(lengths < SKETCH_SIZE, 3, 2)
    return 4 * distinct < quarters * (counts - SHINGLE_WORDS + 1)


def _long_shingles(texts: list[str]) -> Iterator[tuple[Ints, Keys]]:
    """Yields the text and the hash of each long run that ends in five words common in its text."""
    held: list[tuple[Ints, Keys, Keys]] = []
    for words, owners, final in batches(texts, _LONG_SHINGLE_WORDS):
        parts = np.repeat(np.arange(len(owners)), np.diff(words.bounds))
        starts, ends = words.bounds[parts], np.arange(1, len(words) + 1)
        wanted = (ends - starts >= SHINGLE_WORDS) & (ends > words.carried)
        owner, starts, ends = owners[0] + parts[wanted], starts[wanted], ends[wanted]
        short = words.hashes(ends - SHINGLE_WORDS, ends)
        long = words.hashes(np.maximum(ends - _LONG_SHINGLE_WORDS, starts), ends)
        held.append((owner, numbered(owner, short >> _HALF), long))
        if final[-1]:
            owner, short, long = map(np.concatenate, zip(*held, strict=True))
            order = np.argsort(short)
            counts = np.diff(run_starts(short[order]))
            common = order[np.repeat(counts >= _COMMON, counts)]
            yield owner[common], long[common]
            held = []


def _sketch_further(rows: Ints, shingles: Iterable[tuple[Ints, Keys]]) -> Keys:
    """Takes hashes whose owners are positions in `rows`. Returns each row's smallest."""
    found = (numbered(rows[owners], hashes >> _HALF) for owners, hashes in shingles)
    return np.concatenate([np.zeros(0, np.uint64), *map(_smallest, found)])


def _owners(entries: Keys) -> Ints:
    return (entries >> _HALF).view(np.int64)


def _smallest(entries: Keys, kind: Literal["stable"] | None = None) -> Keys:
    """Takes `numbered` hashes. Returns those of each owner's sketch, in order."""
    entries = np.sort(entries, kind=kind)
    keep = np.ones(len(entries), bool)
    keep[1:] = entries[1:] != entries[:-1]
    entries = entries.compress(keep)
    keep = np.ones(len(entries), bool)
    keep[SKETCH_SIZE:] = entries[SKETCH_SIZE:] ^ entries[:-SKETCH_SIZE] >= 2**32
    return entries.compress(keep)
