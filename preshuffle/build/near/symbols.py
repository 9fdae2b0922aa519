"""Finds what the words of a text do not tell: the symbols of a maze, a formula or a long code.

docs/format.md has the rule. It decides rows, so it must never change.
"""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from preshuffle.arrays import Flags, Ints, Keys, Tokens, offsets, slices_by_weight
from preshuffle.filtering.words import (
    WORD,
    are_ascii_letters,
    character_weights,
    polynomial_runs,
    within,
)

# The characters on each side of a mark that are hashed with it.
_AROUND = 16
_PADDING = " " * _AROUND
# More letters in a row are a code or a sequence, and no word.
_LONGEST_WORD = 32
_SHORT_TEXT = 32
_OPERATORS = "+*=<>^\u00d7\u00f7"
# Prose that was cut into tokens has these between spaces.
_PUNCTUATION = ",;:!?\u3001\u3002\uff0c"
_AT_ONCE = 2**16
# The kinds of character. The last two are parts of words.
_SPACE, _SYMBOL, _UNSPACED, _LETTER = range(4)
_LAST_SPACE = 0x3000


def depend_on_symbols(texts: list[str], words: Ints) -> Flags:
    """Says which texts have many marks for their number of `words`."""
    short = words <= _SHORT_TEXT
    found = np.zeros(len(texts), bool)
    for chosen, marks_of, words_each in (short, _marks, 8), (~short, _far_marks, 4):
        rows = np.flatnonzero(chosen & (words > 0))
        counts = np.zeros(len(rows), np.int64)
        for codes, starts, first in _chunks([texts[row] for row in rows.tolist()]):
            places = np.flatnonzero(marks_of(codes, _kinds_of(codes)))
            of_text = np.diff(np.searchsorted(places, starts), append=len(places))
            counts[first : first + len(starts)] += of_text
        found[rows] = counts * words_each >= words[rows]
    return found


def symbol_shingles(texts: list[str]) -> Iterator[tuple[Ints, Keys]]:
    """Yields the text of each mark, and the hash of the characters around it."""
    for codes, starts, first in _chunks([text.lower() for text in texts]):
        kinds = _kinds_of(codes)
        places = np.flatnonzero(_marks(codes, kinds))
        plain = np.where(kinds == _SPACE, ord(" "), codes)
        hashes = polynomial_runs(plain, places, places + 2 * _AROUND + 1)
        yield first + np.searchsorted(starts, places, "right") - 1, hashes


def _chunks(texts: list[str]) -> Iterator[tuple[Tokens, Ints, int]]:
    """Yields bounded runs of characters, with `_AROUND` more on each side.

    With each come the starts of its texts, not counting that margin, and the first one's number.
    """
    texts = [text.replace("\r", "") if "\r" in text else text for text in texts]
    sizes = np.fromiter(map(len, texts), np.int64, len(texts)) + _AROUND
    for some in slices_by_weight(sizes, _AT_ONCE):
        joined, starts = _PADDING.join(["", *texts[some], ""]), offsets(sizes[some])[:-1]
        for at in range(0, len(joined) - 2 * _AROUND, 2 * _AT_ONCE):
            part = joined[at : at + 2 * _AT_ONCE + 2 * _AROUND]
            after, end = np.searchsorted(starts, [at, at + 2 * _AT_ONCE - 1], "right")
            yield _codes(part), starts[after - 1 : end] - at, some.start + int(after) - 1


def _codes(text: str) -> Tokens:
    if text.isascii():
        return np.frombuffer(text.encode(), np.uint8)
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _marks(codes: Tokens, kinds: NDArray[np.uint8]) -> Flags:
    """The far marks, the symbols that stand between spaces, and the operators beside a digit."""
    spaces, digits = kinds == _SPACE, (codes >= ord("0")) & (codes <= ord("9"))
    alone = (_shifted(kinds, 0) == _SYMBOL) & _shifted(spaces, -1) & _shifted(spaces, 1)
    alone &= ~_is_one_of(codes, _PUNCTUATION)
    operators = _is_one_of(codes, _OPERATORS) & (_shifted(digits, -1) | _shifted(digits, 1))
    marks: Flags = _far_marks(codes, kinds) | alone | operators
    return marks


def _far_marks(codes: Tokens, kinds: NDArray[np.uint8]) -> Flags:
    """The symbols with no word within two characters, and the letters deep inside a long word.

    A symbol that repeats the one before is none, so a rule of dashes counts once.
    """
    outside = kinds < _UNSPACED
    marks: Flags = _all_around(outside, 2) & (_shifted(kinds, 0) != _SPACE)
    marks &= _shifted(codes, 0) != _shifted(codes, -1)
    return marks | _all_around(kinds == _LETTER, _LONGEST_WORD // 2)


def _is_one_of(codes: Tokens, characters: str) -> Flags:
    found: Flags = np.logical_or.reduce([_shifted(codes, 0) == ord(each) for each in characters])
    return found


def _all_around(flags: Flags, distance: int) -> Flags:
    """Says where the flag holds for a character and for `distance` others on each side."""
    count, length, covered = len(flags) - 2 * _AROUND, 2 * distance + 1, 1
    while covered < length:
        step = min(covered, length - covered)
        flags, covered = flags[:-step] & flags[step:], covered + step
    return flags[_AROUND - distance :][:count]


def _shifted(values: np.ndarray, by: int) -> np.ndarray:
    """Returns, for each character within the margins, the value `by` places on."""
    return values[_AROUND + by : len(values) - _AROUND + by]


def _kinds_of(codes: Tokens) -> NDArray[np.uint8]:
    narrow = codes.astype(np.uint8, copy=False)
    spaces = within(narrow, "\t", "\r") | within(narrow, "\x1c", " ")
    kinds = are_ascii_letters(narrow).view(np.uint8) * np.uint8(_LETTER - _SYMBOL)
    kinds += ~spaces
    if codes.itemsize > 1:
        wide = np.flatnonzero(codes > 127)
        kinds[wide] = _kinds().take(codes[wide], mode="clip")
    return kinds


@functools.cache
def _kinds() -> NDArray[np.uint8]:
    weights = character_weights()
    kinds = np.select([weights == WORD, weights > 0], [_LETTER, _UNSPACED], _SYMBOL)
    kinds[[code for code in range(_LAST_SPACE + 1) if chr(code).isspace()]] = _SPACE
    return kinds.astype(np.uint8)
