"""Cuts a document into the texts that are tokenized one by one."""

import itertools
import re
from collections.abc import Iterable

from preshuffle.interop.tokenize.segmenting.libraries import sentence_finder
from preshuffle.interop.tokenize.segmenting.settings import SegmentSettings


def cut_document(text: str, settings: SegmentSettings) -> list[str]:
    """Returns texts that add up to `text`, unless the settings ask to strip or collapse it."""
    if settings.max_repeated_len:
        text = collapse_runs(text, settings.max_repeated_len)
    texts = [text]
    if settings.split_sentences:
        texts = cut_after(text, text.split("\n") if settings.chinese else sentence_finder()(text))
    return [each.strip() for each in texts] if settings.strip else texts


def collapse_runs(text: str, longest: int) -> str:
    """Replaces each run of more than `longest` equal characters, but not line breaks, with one."""
    return re.sub(rf"(.)\1{{{longest},}}", r"\1", text)


def cut_after(text: str, sentences: Iterable[str]) -> list[str]:
    """Cuts `text` after each of its `sentences`, and loses nothing that a splitter leaves out.

    White space goes with the next sentence, where a tokenizer expects it: "A. B. " with the
    sentences "A. " and "B. " gives "A." and " B. ".
    """
    bounds = [0]
    for sentence in filter(None, map(str.strip, sentences)):
        if (start := text.find(sentence, bounds[-1])) >= 0:
            bounds.append(start + len(sentence))
    if len(bounds) > 1 and not text[bounds[-1] :].strip():
        bounds.pop()
    return [text[start:end] for start, end in itertools.pairwise([*bounds, len(text)])]
