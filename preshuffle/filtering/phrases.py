"""Looks for many byte strings at once, in many texts."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import hyperscan
import numpy as np
from numpy.typing import NDArray

from preshuffle.arrays import Ints, offsets, slices_by_weight

# Hyperscan refuses a very long pattern, and a very short one is found too often.
_LONGEST_PATTERN, _SHORTEST_PATTERN = 1000, 24
_MANY_FORMS = 256
_BYTES_AT_ONCE = 2**22


class Occurrences(NamedTuple):
    """For each: its text and its phrase, and its bytes within the text.

    It is `counted` unless it overlaps an earlier one of its phrase that is, as with `str.count`.
    """

    text: Ints
    phrase: Ints
    start: Ints
    end: Ints
    counted: NDArray[np.bool_]


class Phrases:
    """Form i is a way to spell the phrase `owners[i]`. No form may be empty.

    Hyperscan finds a part of each form, its pattern, and any rest is compared here.
    """

    def __init__(self, forms: Sequence[bytes], owners: Sequence[int]) -> None:
        self._forms, self._owners = forms, np.array(owners, np.int64)
        self._lengths = self._ends = np.fromiter(map(len, forms), np.int64)
        if len(forms) >= _MANY_FORMS:
            slices = slices_by_weight(self._lengths, _BYTES_AT_ONCE)
            self._ends = np.array([end for some in slices for end in _rare_ends(forms[some])])
        self._partial = np.minimum(self._ends, _LONGEST_PATTERN) < self._lengths
        patterns = [
            form[:end][-_LONGEST_PATTERN:] for form, end in zip(forms, self._ends, strict=True)
        ]
        # Literals compile faster, but only an expression can hold a NUL.
        if not (literal := not any(0 in each for each in patterns)):
            patterns = [b"".join(b"\\x%02x" % byte for byte in each) for each in patterns]
        self._database = hyperscan.Database()
        self._database.compile(patterns, ids=list(range(len(forms))), literal=literal)

    def find(self, data: Any, bounds: Ints) -> Occurrences:
        """Text i is data[bounds[i] : bounds[i + 1]]. Returns the matches by phrase and place."""
        numbers: list[int] = []
        self._database.scan(
            data,
            match_event_handler=lambda form, _, end, *__: numbers.extend((form, end)),
            scratch=hyperscan.Scratch(self._database),
        )
        forms, ends = np.array(numbers, np.int64).reshape(-1, 2).T
        starts = ends - self._ends[forms]
        ends = starts + self._lengths[forms]
        whole = starts >= 0
        unsure = np.flatnonzero(whole & self._partial[forms])
        places = zip(*(each[unsure].tolist() for each in (forms, starts, ends)), strict=True)
        whole[unsure] = [bytes(data[start:end]) == self._forms[n] for n, start, end in places]
        texts, phrases = np.searchsorted(bounds, starts, "right") - 1, self._owners[forms]
        inside = np.flatnonzero(whole & (ends <= bounds[texts + 1]))
        order = inside[np.lexsort([ends[inside], phrases[inside]])]
        texts, phrases, starts, ends = (each[order] for each in (texts, phrases, starts, ends))
        counted = _apart(phrases, starts, ends)
        return Occurrences(texts, phrases, starts - bounds[texts], ends - bounds[texts], counted)


def _rare_ends(forms: Sequence[bytes]) -> Iterator[int]:
    """Yields where the rarest 8 bytes of each form end, judged by these forms and then by letters.

    Hyperscan looks for a pattern's last 8 bytes first, and is over twice as fast if they are rare.
    """
    data, starts = b"".join(forms) + bytes(7), offsets(np.fromiter(map(len, forms), np.int64))
    grams: NDArray[np.uint64] = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    _, kinds, counts = np.unique(grams, return_inverse=True, return_counts=True)
    letters = np.frombuffer(data, np.uint8)
    scores = 1000 * counts[kinds] + np.convolve(
        np.log1p(np.bincount(letters))[letters], np.ones(8), "valid"
    )
    for start, stop in itertools.pairwise(starts.tolist()):
        choices = scores[start + _SHORTEST_PATTERN - 8 : max(stop - 7, 0)]
        yield _SHORTEST_PATTERN + int(choices.argmin()) if len(choices) else stop - start


def _apart(phrases: Ints, starts: Ints, ends: Ints) -> NDArray[np.bool_]:
    """Of "aa" in "aaaaa", takes those that start at 0 and 2."""
    counted = np.ones(len(phrases), bool)
    rows = 1 + np.flatnonzero((phrases[1:] == phrases[:-1]) & (starts[1:] < ends[:-1]))
    last_row, reached, passed = -1, 0, []
    for row, start, end, before in zip(
        *(each.tolist() for each in (rows, starts[rows], ends[rows], ends[rows - 1])), strict=True
    ):
        reached, last_row = reached if row == last_row + 1 else before, row
        if start < reached:
            passed.append(row)
        else:
            reached = end
    counted[passed] = False
    return counted
