"""Gopher's quality and repetition rules (Rae et al. 2021, appendix A.1.1 and table A1)."""

import itertools
import re

import numpy as np

from preshuffle.arrays import Ints, offsets, run_starts

_MIN_WORDS, _MAX_WORDS = 50, 100_000
_STOP_WORDS = frozenset(["the", "be", "to", "of", "and", "that", "have", "with"])
_BULLETS = tuple("•‣⁃◦●○▪■·-*")
_LINE = re.compile(r"\S[^\n]*")
_BLANK_LINES = re.compile(r"\n\s*\n")
# N-grams are counted for many documents at once, in arrays that stay in the CPU's cache.
_WORDS_AT_ONCE = 2**15
# The largest share of a document's word characters, by the number of words in an n-gram.
_TOP = {2: 0.20, 3: 0.18, 4: 0.16}
_DUPLICATE = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.10}


def judge(texts: list[str]) -> list[str | None]:
    """Returns the first rule that each text breaks, or None."""
    reasons: list[str | None] = [None] * len(texts)
    waiting = Repetition()
    for index, text in enumerate(texts):
        # The limit on words also bounds the lists of lines and paragraphs.
        words = text.split(None, _MAX_WORDS)
        reasons[index] = _word_count(words) or _quality(text, words, waiting, index)
        if waiting.size >= _WORDS_AT_ONCE or index == len(texts) - 1:
            for repetitive, reason in waiting.verdicts().items():
                reasons[repetitive] = reason
            waiting = Repetition()
    return reasons


def _word_count(words: list[str]) -> str | None:
    if len(words) < _MIN_WORDS:
        return "gopher_too_few_words"
    return "gopher_too_many_words" if len(words) > _MAX_WORDS else None


def _quality(text: str, words: list[str], waiting: "Repetition", index: int) -> str | None:
    """Applies the rules that need no n-grams, and hands a text that passes to `waiting`."""
    lengths = list(map(len, words))
    if not 3 <= sum(lengths) / len(words) <= 10:
        return "gopher_word_length"
    if text.count("#") / len(words) > 0.1:
        return "gopher_hashes"
    if (text.count("...") + text.count("…")) / len(words) > 0.1:
        return "gopher_ellipses"
    lines = list(map(str.rstrip, _LINE.findall(text)))
    if sum(line.startswith(_BULLETS) for line in lines) / len(lines) > 0.9:
        return "gopher_bullet_lines"
    if sum(line.endswith(("...", "…")) for line in lines) / len(lines) > 0.3:
        return "gopher_ellipsis_lines"
    if _too_few_letters(words):
        return "gopher_alphabetic_words"
    if not _has_stop_words(words):
        return "gopher_stop_words"
    paragraphs = list(map(str.strip, _BLANK_LINES.split(text.strip())))
    reason = _duplicates(lines, "line") or _duplicates(paragraphs, "paragraph")
    if reason is None:
        waiting.add(index, words, lengths)
    return reason


def _too_few_letters(words: list[str]) -> bool:
    mixed = list(itertools.filterfalse(str.isalpha, words))
    if len(mixed) * 5 <= len(words):
        return False
    return sum(not any(map(str.isalpha, word)) for word in mixed) * 5 > len(words)


def _has_stop_words(words: list[str]) -> bool:
    found = filter(_STOP_WORDS.__contains__, map(str.lower, words))
    first = next(found, None)
    return any(word != first for word in found)


def _duplicates(items: list[str], unit: str) -> str | None:
    """Every copy of an item after the first is a duplicate."""
    distinct = set(items)
    if (len(items) - len(distinct)) / len(items) > 0.3:
        return f"gopher_duplicate_{unit}s"
    characters = sum(map(len, items))
    if (characters - sum(map(len, distinct))) / characters > 0.2:
        return f"gopher_duplicate_{unit}_characters"
    return None


class Repetition:
    """Gathers documents' words end to end, then judges the documents together.

    A word's id is the place where it first occurs in its document, so no two documents share an
    id. Each ends with an empty word of its own id, so no repeated n-gram runs into the next.
    """

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._lengths: list[int] = []
        self._sizes: dict[int, int] = {}

    @property
    def size(self) -> int:
        return len(self._ids)

    def add(self, document: int, words: list[str], lengths: list[int]) -> None:
        first_places: dict[str, int] = {}
        self._ids += map(first_places.setdefault, words, itertools.count(self.size))
        self._ids.append(self.size)
        self._lengths += lengths
        self._lengths.append(0)
        self._sizes[document] = len(words) + 1

    def verdicts(self) -> dict[int, str]:
        """Returns the first rule broken by each document that breaks one."""
        documents, sizes = list(self._sizes), np.array(list(self._sizes.values()), np.int64)
        ids = np.fromiter(self._ids, np.int64, self.size)
        before = offsets(np.fromiter(self._lengths, np.int64, self.size))
        owner = np.repeat(np.arange(len(sizes)), sizes)
        totals = np.diff(before[offsets(sizes)])
        # Only a repeated n-gram can begin a longer repeated one, so few places outlast each round.
        places = np.flatnonzero(np.bincount(ids)[ids] > 1)
        groups = ids[places]
        reasons: dict[int, str] = {}
        for n, limit in (_TOP | _DUPLICATE).items():
            if not len(places):
                break
            places, groups, counts = _repeated(places, groups * len(ids) + ids[places + n - 1])
            if n in _TOP:
                characters = _in_top(places, counts, n, before, owner)
            else:
                characters = _covered(np.sort(places), n, before, owner)
            name = f"gopher_{'top' if n in _TOP else 'duplicate'}_{n}gram"
            for index in np.flatnonzero(characters / totals > limit).tolist():
                reasons.setdefault(documents[index], name)
        return reasons


def _repeated(places: Ints, keys: Ints) -> tuple[Ints, Ints, Ints]:
    """Returns the places whose key recurs, a small number for that key, and the key's count."""
    order = np.argsort(keys)
    counts = np.diff(run_starts(keys[order]))
    groups = np.repeat(np.arange(len(counts)), counts)
    recurs = counts[groups] > 1
    groups = groups[recurs]
    return places[order[recurs]], groups, counts[groups]


def _in_top(places: Ints, counts: Ints, n: int, before: Ints, owner: Ints) -> Ints:
    """Returns each document's count times length of its most frequent n-gram, longest on a tie."""
    best = np.zeros(owner[-1] + 1, np.int64)
    np.maximum.at(best, owner[places], counts << 32 | (before[places + n] - before[places]))
    return (best >> 32) * (best & 0xFFFFFFFF)


def _covered(places: Ints, n: int, before: Ints, owner: Ints) -> Ints:
    """Returns each document's characters in the n-grams at the sorted `places`, each once.

    3-grams at [0, 1, 7] cover the words 0 to 1, 1 to 4 and 7 to 10, ends excluded.
    """
    ends = places + n
    ends[:-1] = np.minimum(ends[:-1], places[1:])
    sums = np.bincount(owner[places], before[ends] - before[places], owner[-1] + 1)
    return sums.astype(np.int64)
