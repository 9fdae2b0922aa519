"""Looks for many byte strings at once, in many texts."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ahocorasick_rs import BytesAhoCorasick
from numpy.typing import NDArray

from preshuffle.arrays import Ints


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
    """Form i is a way to spell the phrase `owners[i]`. No form may be empty."""

    def __init__(self, forms: Sequence[bytes], owners: Sequence[int]) -> None:
        self._matcher, self._owners = BytesAhoCorasick(forms), np.array(owners, np.int64)

    def find(self, data: Any, bounds: Ints) -> Occurrences:
        """Text i is data[bounds[i] : bounds[i + 1]]. Returns the matches by phrase and place."""
        matches = self._matcher.find_matches_as_indexes(data, overlapping=True)
        numbers = np.fromiter(itertools.chain.from_iterable(matches), np.int64, 3 * len(matches))
        forms, starts, ends = numbers.reshape(-1, 3).T
        texts, phrases = np.searchsorted(bounds, starts, "right") - 1, self._owners[forms]
        inside = np.flatnonzero(ends <= bounds[texts + 1])
        # The matcher gives them by their ends.
        order = inside[np.argsort(phrases[inside], kind="stable")]
        texts, phrases, starts, ends = (each[order] for each in (texts, phrases, starts, ends))
        counted = _apart(phrases, starts, ends)
        return Occurrences(texts, phrases, starts - bounds[texts], ends - bounds[texts], counted)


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
