"""Finds the places in a text where a fast engine may not give the reference's ids.

The engines differ mostly on single characters, because each was built with other Unicode tables.
Which characters depends on the tokenizer, so there is no list: a character is tried on both
engines the first time it turns up.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from preshuffle.tokenizing.cuts import AddedToken
from preshuffle.tokenizing.engines import Engine, disagreements

_UNTRIED, _TRUSTED, _SUSPECT = range(3)
_SCAN_BYTES = 1 << 18  # Small enough for the temporary arrays to stay in the processor's cache.


class Suspects:
    """Learns, for one tokenizer and engine, what to keep from that engine."""

    def __init__(
        self, fast: Engine, reference: Engine, tokens: Iterable[AddedToken], may_compose: bool
    ) -> None:
        """`tokens` are suspect wherever they are spelled out."""
        self._may_compose = may_compose
        self._fast = fast
        self._reference = reference
        self._verdicts = np.full(0x110000, _UNTRIED, np.uint8)
        characters = [chr(code) for code in range(128)]
        self.ascii = self._differing(characters, [_in_context(c) for c in characters])
        """The ASCII characters that are suspect anywhere."""
        # Tabs are too frequent to be suspect for what an engine does to one before "'s".
        quoted = self._differing(characters, [f"a{c}'s {c}{c}'ll" for c in characters])
        strings = [c + "'" for c in quoted if c not in self.ascii]
        strings += sorted(token.content for token in tokens)
        # One pattern per first character: `re` is fast only when it can skip to a literal.
        groups = itertools.groupby(sorted(self.ascii + strings), key=lambda string: string[:1])
        self._patterns = [
            (first.encode(), re.compile(b"|".join(re.escape(s.encode()) for s in group)))
            for first, group in groups
        ]

    def find(self, texts: Sequence[bytes]) -> dict[int, list[int]]:
        """Returns the byte positions of the suspects, ascending, by the index of their text."""
        found: dict[int, list[int]] = {}
        if self._patterns:
            _assign(found, range(len(texts)), texts, self._find_strings(b"".join(texts)))
        wide = [i for i, text in enumerate(texts) if not text.isascii()]
        if wide:
            chosen = [texts[i] for i in wide]
            _assign(found, wide, chosen, self._find_characters(b"".join([*chosen, b"\0\0\0"])))
        return {index: sorted(positions) for index, positions in found.items()}

    def _find_strings(self, data: bytes) -> list[int]:
        present = (pattern for first, pattern in self._patterns if first in data)
        matches = (match for pattern in present for match in pattern.finditer(data))
        # Both ends: a match across two texts can hide one that starts inside it.
        return [position for m in matches for position in (m.start(), m.end() - 1)]

    def _find_characters(self, data: bytes) -> list[int]:
        array = np.frombuffer(data, np.uint8)
        found: list[int] = []
        for start in range(0, len(array), _SCAN_BYTES):
            leads = _leads_to_look_up(array[start : start + _SCAN_BYTES]) + start
            codes = _code_points(array, leads)
            verdicts = self._verdicts.take(codes)
            if (verdicts != _TRUSTED).any():
                self._try(np.unique(codes[verdicts == _UNTRIED]).tolist())
                found += leads[self._verdicts.take(codes) == _SUSPECT].tolist()
        return found

    def _try(self, codes: list[int]) -> None:
        self._verdicts[codes] = _SUSPECT
        settled = [c for c in map(chr, codes) if not (self._may_compose and _is_recent(c))]
        texts = [_in_context(c) + f" a{c}'s" + _among_marks(c) for c in settled]
        trusted = set(settled).difference(self._differing(settled, texts))
        self._verdicts[[ord(c) for c in trusted]] = _TRUSTED

    def _differing(self, characters: list[str], texts: list[str]) -> list[str]:
        encoded = [text.encode() for text in texts]
        return [characters[i] for i in disagreements(self._fast(encoded), self._reference(encoded))]


def _in_context(c: str) -> str:
    """Shows whether `c` counts as a letter, digit, space or punctuation, and what it becomes."""
    return f"{c}a{c}s {c}1{c}. {c}{c} .{c},{c}\n{c}a  {c}a\n\n{c}"


def _among_marks(c: str) -> str:
    """Shows how a character that joins the one before it is ordered, composed and folded."""
    joins = unicodedata.category(c) in ("Mn", "Mc", "Me", "Cf", "Sk", "Lm")
    return f" a\u0301{c}\u0316 e{c}\u0334 ²{c} ª{c} \xa0{c}" if joins else ""


def _is_recent(c: str) -> bool:
    """Whether `c` may compose with a neighbour in one Unicode version and not in another.

    Trying the character alone would not show that.
    """
    if "\U0001f000" <= c <= "\U0001faff":  # Set aside for emoji and other symbols.
        return False
    category = unicodedata.category(c)
    return category == "Cn" or (category[0] == "M" and unicodedata.ucd_3_2_0.category(c) == "Cn")


def _leads_to_look_up(data: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Returns where the characters beyond ASCII start, but for most Cyrillic, Han and Hangul.

    Those are plain letters, so frequent that looking each up would show in the run time.
    The launch probe covers them.
    """
    wanted = data >= 0xC2
    for first, count in ((0xD0, 2), (0xE5, 5), (0xEB, 2)):
        wanted &= data - np.uint8(first) >= count  # A lower byte wraps around.
    return np.flatnonzero(wanted)


def _code_points(data: NDArray[np.uint8], leads: NDArray[np.intp]) -> NDArray[np.int32]:
    """Decodes the characters of two to four bytes that start at `leads`: C3 A9 gives 0xE9."""
    first = data.take(leads).astype(np.int32)
    two = (first & 0x1F) << 6 | data.take(leads + 1) & 0x3F
    three = two << 6 | data.take(leads + 2) & 0x3F
    four = (three << 6 | data.take(leads + 3) & 0x3F) & 0x1FFFFF
    return np.where(first < 0xE0, two, np.where(first < 0xF0, three, four))


def _assign(
    found: dict[int, list[int]], indices: Sequence[int], texts: Sequence[bytes], joined: list[int]
) -> None:
    """Adds positions in the concatenation of `texts` to `found`, as positions in each text."""
    if joined:
        starts = np.cumsum([0, *map(len, texts)])
        owners = np.searchsorted(starts, joined, side="right") - 1
        for owner, position in zip(
            owners.tolist(), (joined - starts[owners]).tolist(), strict=True
        ):
            found.setdefault(indices[owner], []).append(position)
