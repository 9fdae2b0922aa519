"""Finds phrases in runs of tokens, whatever tokens they got in their context."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from preshuffle.arrays import Ints, Tokens, offsets
from preshuffle.filtering.phrases import Occurrences, Phrases
from preshuffle.tokenizing.decoder import Decoder, Spelled

_CONTEXT_CHARACTERS = 40


@dataclass(frozen=True)
class Query:
    """Each phrase's forms: as it is given, and as the tokenizer gives it back."""

    phrases: list[str]
    forms: list[list[bytes]]
    ignore_case: bool

    @classmethod
    def of(cls, phrases: list[str], stored: Sequence[str], ignore_case: bool) -> "Query":
        spell = _folded if ignore_case else bytes
        pairs = zip(phrases, stored, strict=True)
        return cls(
            phrases, [[*{spell(t.encode()): 0 for t in pair}] for pair in pairs], ignore_case
        )

    @functools.cached_property
    def reach(self) -> int:
        """The bytes on each side of a cut that decide what is counted there.

        A match does not count if it overlaps an earlier one, as those of "abab" can.
        """
        longest = max(len(form) for forms in self.forms for form in forms)
        long = (form for forms in self.forms for form in forms if 2 * len(form) > longest)
        return max([longest, *(2 * len(form) for form in long if _can_overlap(form))])


class Matches(NamedTuple):
    """Occurrences in pieces of the tokens. Each piece is tokens[first:last], of `size` bytes."""

    found: Occurrences
    first: Ints
    last: Ints
    size: Ints


class Matcher:
    """A phrase is looked for within each document, and never within the token that ends one.

    One that spells such a token out is looked for in whole rows.
    """

    def __init__(self, query: Query, decoder: Decoder) -> None:
        self.query, self.decoder = query, decoder
        marks = [decoder.decode_rows([np.array([each])])[0].encode() for each in decoder.marks]
        marks = list(filter(None, map(_folded, marks) if query.ignore_case else marks))
        kinds: dict[bool, list[tuple[bytes, int]]] = {}
        for number, forms in enumerate(query.forms):
            marked = any(mark in forms[0] for mark in marks)
            kinds.setdefault(marked, []).extend((form, number) for form in forms)
        self._phrases = {kind: Phrases(*zip(*each, strict=True)) for kind, each in kinds.items()}

    def find(self, tokens: Tokens, spelled: Spelled, rows: Ints, documents: Ints) -> Matches:
        """Takes where each of the `rows` and `documents` starts in the tokens, then their end."""
        found = list(self._find(tokens, spelled, rows, documents))
        occurrences = Occurrences(
            *map(np.concatenate, zip(*(each.found for each in found), strict=True))
        )
        return Matches(occurrences, *map(np.concatenate, zip(*(m[1:] for m in found), strict=True)))

    def _find(
        self, tokens: Tokens, spelled: Spelled, rows: Ints, documents: Ints
    ) -> Iterator[Matches]:
        for marked, phrases in self._phrases.items():
            marks = np.zeros(0, np.int64)
            for mark in () if marked else self.decoder.marks:
                marks = np.append(marks, np.flatnonzero(tokens == mark))
            cuts = np.unique(np.concatenate([rows if marked else documents, marks, marks + 1]))
            data, bounds = spelled.pieces(cuts)
            if self.query.ignore_case:
                pieces = [_folded(bytes(data[a:b])) for a, b in itertools.pairwise(bounds)]
                data, bounds = b"".join(pieces), offsets(np.fromiter(map(len, pieces), np.int64))
            found = phrases.find(data, bounds)
            wanted = ~np.isin(cuts[:-1], marks)[found.text]
            found = Occurrences._make(each[wanted] for each in found)
            yield Matches(
                found, cuts[found.text], cuts[found.text + 1], np.diff(bounds)[found.text]
            )

    def find_apart(self, tokens: Tokens, lengths: Ints) -> tuple[Ints, Matches]:
        """Searches runs of tokens that each lie in one document. Also returns each match's run."""
        starts = offsets(lengths)
        matches = self.find(tokens, self.decoder.spell(tokens), starts, starts)
        return np.searchsorted(starts, matches.first, "right") - 1, matches

    def describe(self, tokens: Tokens, within: slice, matches: Matches, n: int) -> tuple[int, str]:
        """Returns the token of tokens[within] at which match `n` starts, and an excerpt."""
        first, last, decode = matches.first[n], matches.last[n], self._decode
        piece = tokens[first:last]
        data = bytes(self.decoder.spell(piece).pieces(np.array([0, len(piece)]))[0])
        data = _folded(data) if self.query.ignore_case else data
        start, end = (len(data[: at[n]].decode(errors="replace")) for at in matches.found[2:4])
        token = bisect.bisect_right(
            range(len(piece) - 1), start, key=lambda count: len(decode(piece[: count + 1]))
        )
        before = decode(tokens[within.start : first])
        text = before + decode(piece) + decode(tokens[last : within.stop])
        start, end = (
            len(before) + start - _CONTEXT_CHARACTERS,
            len(before) + end + _CONTEXT_CHARACTERS,
        )
        return int(first) + token - within.start, text[max(0, start) : end]

    def _decode(self, tokens: Tokens) -> str:
        return self.decoder.decode_rows([tokens])[0]


def _can_overlap(form: bytes) -> bool:
    view = memoryview(form)
    return any(byte == form[0] and view[n:] == view[:-n] for n, byte in enumerate(form) if n)


def _folded(data: bytes) -> bytes:
    if data.isascii():
        return data.lower()
    text = data.decode(errors="surrogateescape").lower().replace("ς", "σ")
    return text.encode(errors="surrogateescape")
