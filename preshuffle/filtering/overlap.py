"""Finds the documents that share a run of words with an evaluation text."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from preshuffle.arrays import Ints, Keys
from preshuffle.filtering.words import WORD, Words, batches

# Fewer words than this occur together by chance, so they count only as a whole document.
_FEWEST_WORDS = 8
_MOST_DETAIL = 300


class Ngrams(msgspec.Struct, frozen=True):
    """What is kept of the evaluation texts. The arrays are of 64-bit integers.

    `hashes` are sorted, and `origins` gives each one's first source in `places`. `weights` are
    the lengths of run to look for. Every such run begins with one of `openings`.
    """

    n: int
    hashes: bytes
    origins: bytes
    places: list[str]
    weights: list[int]
    openings: bytes


def index_ngrams(texts: list[str], places: list[str], n: int) -> Ngrams:
    """Hashes the n-grams of `texts`, and whole those texts that have none."""
    full, least = n * WORD, min(n, _FEWEST_WORDS) * WORD
    hashes, origins, openings, weights = [], [], [], {full}
    for words, owners, final in batches(texts, n):
        every, limits = np.arange(len(words)), words.limits()
        firsts, ends = words.runs(every, full, limits)
        short = words.whole_texts(final, full)
        short_firsts, short_ends = words.bounds[short], words.bounds[short + 1]
        weights.update((words.before[short_ends] - words.before[short_firsts]).tolist())
        firsts, ends = np.append(firsts, short_firsts), np.append(ends, short_ends)
        hashes.append(words.hashes(firsts, ends))
        origins.append(np.array(owners)[words.text_of(firsts)])
        openings.append(words.hashes(*words.runs(firsts, least, ends)))
    all_hashes, all_origins = np.concatenate(hashes), np.concatenate(origins)
    order = np.lexsort((all_origins, all_hashes))
    distinct, first = np.unique(all_hashes[order], return_index=True)
    return Ngrams(
        n=n,
        hashes=distinct.astype("<u8").tobytes(),
        origins=all_origins[order[first]].astype("<i8").tobytes(),
        places=places,
        weights=sorted(weight for weight in weights if weight >= least),
        openings=np.concatenate(openings).astype("<u8").tobytes(),
    )


class Overlap:
    """Looks for `Ngrams` in documents. There must be at least one."""

    def __init__(self, ngrams: Ngrams) -> None:
        self._n, self._places, self._weights = ngrams.n, ngrams.places, ngrams.weights
        self._least = min(ngrams.n, _FEWEST_WORDS) * WORD
        self._hashes = np.frombuffer(ngrams.hashes, "<u8").copy()
        self._origins = np.frombuffer(ngrams.origins, "<i8")
        # A table of bits, at most 1 in 32 set, spares nearly every word the binary searches.
        openings = np.frombuffer(ngrams.openings, "<u8")
        bits = max(16, len(openings).bit_length() + 5)
        self._shift = np.uint64(64 - bits)
        self._table = np.zeros(2**bits // 8, np.uint8)
        np.bitwise_or.at(self._table, *self._slots(openings))

    def find(self, texts: list[str]) -> list[str | None]:
        """Returns, for each text, the source and the words of the match that ends first."""
        found: list[str | None] = [None] * len(texts)
        for words, owners, final in batches(texts, self._n):
            firsts, ends = self._candidates(words, final)
            hashes = words.hashes(firsts, ends)
            at = np.minimum(np.searchsorted(self._hashes, hashes), len(self._hashes) - 1)
            hits = np.flatnonzero(self._hashes[at] == hashes)
            hits = hits[np.lexsort((firsts[hits], ends[hits]))]
            parts, earliest = np.unique(words.text_of(firsts[hits]), return_index=True)
            for part, hit in zip(parts.tolist(), hits[earliest].tolist(), strict=True):
                if found[owners[part]] is None:
                    shared = words.spell(firsts[hit], ends[hit])[:_MOST_DETAIL]
                    found[owners[part]] = f"{self._places[self._origins[at[hit]]]}: {shared}"
        return found

    def _candidates(self, words: Words, final: list[bool]) -> tuple[Ints, Ints]:
        limits = words.limits()
        hashes, whole = words.run_from_each(self._least)
        places, masks = self._slots(hashes)
        firsts = np.flatnonzero(whole & (self._table[places] & masks != 0))
        runs = [words.runs(firsts, weight, limits[firsts]) for weight in self._weights]
        tiny = words.whole_texts(final, self._least)
        runs.append((words.bounds[tiny], words.bounds[tiny + 1]))
        return np.concatenate([run[0] for run in runs]), np.concatenate([run[1] for run in runs])

    def _slots(self, hashes: Keys) -> tuple[Ints, NDArray[np.uint8]]:
        slots = (hashes >> self._shift).view(np.int64)
        return slots >> 3, np.uint8(1) << (slots & 7).astype(np.uint8)
