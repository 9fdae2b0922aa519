"""C4's page rules (Raffel et al. 2020, section 2.2), as verdicts that alter no text."""

import itertools
import re

_MIN_LINE_WORDS = 5
_MIN_SENTENCES = 3
_NOTICES = (
    "terms of use",
    "privacy policy",
    "cookie policy",
    "uses cookies",
    "use of cookies",
    "use cookies",
)
# Five words take nine characters, so shorter lines need no look.
_LINE = re.compile(r"[^\n\r]{9,}")
_LONG_WORD = re.compile(r"(?<!\S)\S{1001}")
_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_SENTENCE_BREAK = re.compile(r"""[.?!]["')\]]?\s+(?=["'(\[]?[A-Z])""")


def judge(texts: list[str]) -> list[str | None]:
    """Returns the first rule that each text breaks, or None."""
    return [_judge_page(text) for text in texts]


def _judge_page(text: str) -> str | None:
    suspect = "{" in text or "lorem ipsum" in text.lower()
    sentences = 0
    for match in _LINE.finditer(text):
        raw = match[0].strip()
        if not raw.endswith((".", "?", "!", '"', "]")):
            continue
        line = _CITATION.sub("", raw)
        if not _is_prose(line) or (len(raw) > 1000 and _LONG_WORD.search(raw)):
            continue
        lower = line.lower()
        if suspect and "lorem ipsum" in raw.lower():
            return "c4_lorem_ipsum"
        if "javascript" in lower:
            continue
        if "{" in line:
            return "c4_curly_bracket"
        if sentences < _MIN_SENTENCES and not any(notice in lower for notice in _NOTICES):
            breaks = itertools.islice(_SENTENCE_BREAK.finditer(line), _MIN_SENTENCES)
            sentences += 1 + len(list(breaks))
            if sentences >= _MIN_SENTENCES and not suspect:
                break
    return None if sentences >= _MIN_SENTENCES else "c4_too_few_sentences"


def _is_prose(line: str) -> bool:
    return (
        line.endswith((".", "?", "!", '"'))
        and not line.endswith("...")
        and len(line.split(None, _MIN_LINE_WORDS - 1)) == _MIN_LINE_WORDS
    )
