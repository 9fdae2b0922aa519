"""Normalises text, and hashes runs of its words, for decontamination and near duplicates.

Lengths are counted in quarters of a word, because in a script written without spaces each
character stands as a word of less than full weight.
"""

import functools
import unicodedata
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from preshuffle.arrays import Flags, Ints, Keys, Tokens, offsets

WORD = 4
# Han and kana take about two characters to a word; Thai, Lao, Tibetan, Myanmar and Khmer four.
_UNSPACED = {
    2: [(0x3005, 0x30FF), (0x31F0, 0x31FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x33FFF)],
    1: [(0x0E00, 0x0FFF), (0x1000, 0x109F), (0x1780, 0x17FF)],
}
_LAST_CHARACTER = 0x34000
_LETTER_BASE, _WORD_BASE = 0x9E3779B97F4A7C15, 0xD1342543DE82EF95
_PAIR_BASE = _LETTER_BASE**2 % 2**64
_AT_ONCE = 2**16


def normalise(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def segments(text: str) -> Iterator[str]:
    """Yields `text`, normalised, in parts of bounded size that are cut between words."""
    start = 0
    while len(text) - start > _AT_ONCE:
        end = start + _AT_ONCE
        # Before a separator or a Han character, where normalising joins nothing across the cut.
        safe = (at for at in range(end, start + _AT_ONCE // 2, -1) if _is_safe_cut(text[at]))
        end = next(safe, end)
        yield normalise(text[start:end])
        start = end
    yield normalise(text[start:])


def _is_safe_cut(character: str) -> bool:
    if character.isascii():
        return not character.isalnum()
    return character.isspace() or "\u3400" <= character <= "\u9fff"


class Words:
    """The words of several normalised texts, end to end. Text i has words bounds[i]:bounds[i+1]."""

    def __init__(self, texts: list[str], carried: int = 0) -> None:
        # How many of the first words end an earlier part of the same text too.
        self.carried = carried
        self._joined = " ".join(["", *texts, ""])
        codes, weights = _characters(self._joined)
        letter = weights == WORD
        self._starts = np.flatnonzero((weights[1:] > 0) > (letter[1:] & letter[:-1])) + 1
        self._letter = letter
        text_starts = offsets(np.fromiter(map(len, texts), np.int64, len(texts)) + 1)
        self.bounds: Ints = np.searchsorted(self._starts, text_starts)
        # The weight of all the words before each word, then of all.
        self.before = (
            np.arange(0, WORD * len(self) + 1, WORD)
            if self._joined.isascii()
            else offsets(weights.take(self._starts))
        )
        self._all_spaced = self.before[-1] == WORD * len(self)
        self._sums = _prefix_sums(self._word_hashes(codes))

    def __len__(self) -> int:
        return len(self._starts)

    def ends(self, firsts: Ints, weight: int) -> Ints:
        """Returns where the shortest run of `weight` from each word ends, perhaps past the last."""
        if self._all_spaced:
            return firsts + -(-weight // WORD)
        return np.searchsorted(self.before, self.before[firsts] + weight)

    def runs(self, firsts: Ints, weight: int, limits: Ints) -> tuple[Ints, Ints]:
        """Returns the first and end words of the runs of `weight` that end within their limit."""
        ends = self.ends(firsts, weight)
        fits = ends <= limits
        return firsts[fits], ends[fits]

    def run_from_each(self, weight: int) -> tuple[Keys, NDArray[np.bool_]]:
        """Returns the hash of the run of `weight` from each word, and if its text has one."""
        if not self._all_spaced:
            ends = self.ends(every := np.arange(len(self)), weight)
            return self.hashes(every, np.minimum(ends, len(self))), ends <= self.limits()
        # Runs of one length need no look-up for each word.
        count, hashes = -(-weight // WORD), np.zeros(len(self), np.uint64)
        np.subtract(self._sums[count:], self._sums[:-count], out=hashes[: len(self._sums[count:])])
        hashes *= _powers(_inverse(_WORD_BASE), len(self))
        whole, last = np.ones(len(self), bool), self.bounds[1:, np.newaxis] - np.arange(1, count)
        whole[last[last >= 0]] = False
        return hashes, whole

    def limits(self) -> Ints:
        """Returns, for each word, where its text ends."""
        return np.repeat(self.bounds[1:], np.diff(self.bounds))

    def whole_texts(self, final: list[bool], below: int) -> Ints:
        """Returns the `final` texts that have words, but of less weight than `below`."""
        weights = np.diff(self.before[self.bounds])
        return np.flatnonzero((weights > 0) & (weights < below) & np.array(final))

    def are_numbers(self) -> NDArray[np.bool_]:
        """Says of each word whether it starts with a digit."""
        return np.array([self._joined[start].isdigit() for start in self._starts.tolist()], bool)

    def text_of(self, words: Ints) -> Ints:
        return np.searchsorted(self.bounds, words, "right") - 1

    def hashes(self, firsts: Ints, ends: Ints) -> Keys:
        """Returns a hash of each run of words that does not depend on where the run stands."""
        return _run_hashes(self._sums, firsts, ends)

    def spell(self, first: int, end: int) -> str:
        """Returns a run's words, with spaces between them if their script has spaces."""
        parts = []
        for start in self._starts[first:end].tolist():
            if self._letter[start]:
                parts.append(f" {self._joined[start : start + self._letter[start:].argmin()]} ")
            else:
                parts.append(self._joined[start])
        return " ".join("".join(parts).split())

    def _word_hashes(self, codes: Tokens) -> Keys:
        """Separators must be 0 in `codes`, so that a sum up to the next word is a word's own."""
        if codes.itemsize == 1:
            # Two neighbours are never of two words, so half as many terms will do.
            pairs = codes[: len(codes) & ~1].view("<u2")
            terms, base, firsts = _pair_terms().take(pairs), _PAIR_BASE, self._starts >> 1
        else:
            terms, base, firsts = codes.astype(np.uint64), _LETTER_BASE, self._starts
        terms *= _powers(base, len(terms))
        before = _sums_before(terms).take(np.append(firsts, len(terms)))
        hashes: Keys = before[1:] - before[:-1]
        hashes *= _powers(_inverse(_LETTER_BASE), len(codes)).take(self._starts)
        # Scrambled, or the two polynomials would let letters trade places between words.
        return _scrambled(hashes)


def batches(texts: list[str], overlap: int) -> Iterator[tuple[Words, list[int], list[bool]]]:
    """Yields bounded amounts of words, the text each part is from, and whether the part ends it.

    A long text comes in parts, each of which begins with the last `overlap` words' weight of the
    part before, so that every run of that weight lies whole in some part.
    """
    parts: list[str] = []
    owners: list[int] = []
    size = carried = 0
    for index, text in enumerate(texts):
        for number, part in enumerate(segments(text)):
            if number:
                words = Words(parts, carried)
                yield words, owners, [True] * (len(owners) - 1) + [False]
                first = int(np.searchsorted(words.before, words.before[-1] - overlap * WORD - WORD))
                carried = len(words) - max(first, int(words.bounds[-2]))
                part = f"{words.spell(len(words) - carried, len(words))} {part}"
                parts, owners, size = [], [], 0
            parts.append(part)
            owners.append(index)
            size += len(part) + 1
        if size >= _AT_ONCE or index == len(texts) - 1:
            yield Words(parts, carried), owners, [True] * len(owners)
            parts, owners, size, carried = [], [], 0, 0


def polynomial_runs(codes: Tokens, firsts: Ints, ends: Ints) -> Keys:
    """Returns a hash of each run of characters that does not depend on where the run stands."""
    sums = _prefix_sums(_scrambled(codes.astype(np.uint64)))
    return _run_hashes(sums, firsts, ends)


def _run_hashes(sums: Keys, firsts: Ints, ends: Ints) -> Keys:
    inverse = _powers(_inverse(_WORD_BASE), len(sums))
    hashes: Keys = (sums.take(ends) - sums.take(firsts)) * inverse.take(firsts)
    return hashes


def _scrambled(hashes: Keys) -> Keys:
    """Mixes the bits of each value, in place."""
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        hashes ^= hashes >> np.uint64(31)
        hashes *= np.uint64(factor)
    hashes ^= hashes >> np.uint64(31)
    return hashes


def _characters(text: str) -> tuple[Tokens, NDArray[np.uint8]]:
    """Returns each character's code, or 0 for a separator, and its weight."""
    if text.isascii():
        narrow = np.frombuffer(text.encode(), np.uint8)
        letters = are_ascii_letters(narrow).view(np.uint8)
        return narrow * letters, letters * np.uint8(WORD)
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    weights = character_weights().take(codes, mode="clip")
    return codes * (weights > 0), weights


def are_ascii_letters(codes: NDArray[np.uint8]) -> Flags:
    """Digits count too. Arithmetic on bytes is many times faster than a table."""
    return within(codes | np.uint8(32), "a", "z") | within(codes, "0", "9")


def within(codes: NDArray[np.uint8], first: str, last: str) -> Flags:
    inside: Flags = codes - np.uint8(ord(first)) <= ord(last) - ord(first)
    return inside


@functools.cache
def _pair_terms() -> Keys:
    second, first = np.divmod(np.arange(2**15, dtype=np.uint64), np.uint64(256))
    terms: Keys = first + second * np.uint64(_LETTER_BASE)
    return terms


@functools.cache
def _inverse(base: int) -> int:
    return pow(base, -1, 2**64)


def _prefix_sums(hashes: Keys) -> Keys:
    return _sums_before(hashes * _powers(_WORD_BASE, len(hashes)))


def _sums_before(terms: Keys) -> Keys:
    """Returns the sum before each term, then that of all, modulo 2**64."""
    return offsets(terms.view(np.int64)).view(np.uint64)


def _powers(base: int, count: int) -> Keys:
    """Returns 1, base, base**2 and so on, modulo 2**64."""
    return _power_table(base, max(18, count.bit_length()))[:count]


@functools.lru_cache(maxsize=8)
def _power_table(base: int, bits: int) -> Keys:
    factors = np.full(2**bits, base, np.uint64)
    factors[0] = 1
    return np.cumprod(factors, dtype=np.uint64)


@functools.cache
def character_weights() -> NDArray[np.uint8]:
    """Returns each character's weight as the start of a word: 0 for one that separates words."""
    kinds = map(unicodedata.category, map(chr, range(_LAST_CHARACTER + 1)))
    weights = np.array([WORD * (kind[0] in "LMN") for kind in kinds], np.uint8)
    weights[0xFE00:0xFE10] = 0  # Variation selectors, which trail emoji, are classed as marks.
    for weight, ranges in _UNSPACED.items():
        for first, last in ranges:
            weights[first : last + 1] = np.minimum(weights[first : last + 1], weight)
    return weights
