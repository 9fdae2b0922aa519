"""Gopher's quality and repetition rules (Rae et al. 2021, appendix A.1.1 and table A1)."""

import itertools
import re

from preshuffle.filtering.repetition import Repetition

_MIN_WORDS, _MAX_WORDS = 50, 100_000
_STOP_WORDS = frozenset(["the", "be", "to", "of", "and", "that", "have", "with"])
_BULLETS = tuple("•‣⁃◦●○▪■·-*")
_LINE = re.compile(r"\S[^\n]*")
_BLANK_LINES = re.compile(r"\n\s*\n")
# N-grams are counted for many documents at once, in arrays that stay in the CPU's cache.
_WORDS_AT_ONCE = 2**15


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


def _quality(text: str, words: list[str], waiting: Repetition, index: int) -> str | None:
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
