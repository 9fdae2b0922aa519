"""Where a text can be cut so that its pieces, encoded apart, give the ids of the whole.

A model never looks across two pre-tokens. So a cut is safe if the pre-tokenizer always splits
there, and if neither it, the normalizer nor an added token looks across that place. Every cut
here lies between the end of a word and the whitespace after it. A tokenizer with a step that
is not known to respect such a place is never cut.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

# The lookbehinds rule out Unicode's whitespace, in UTF-8: its runs must stay whole.
_AFTER_VISIBLE = (
    rb"(?<=[!-~\x80-\xbf].)(?<!\xc2[\x85\xa0].)"
    rb"(?<!(?:\xe1\x9a\x80|\xe1\xa0\x8e|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]|\xe2\x81\x9f|\xe3\x80\x80).)"
)
_SPACE_OR_NEWLINE = re.compile(rb"[ \n]" + _AFTER_VISIBLE, re.DOTALL)
_SPACE = re.compile(rb" " + _AFTER_VISIBLE, re.DOTALL)
_SPACE_AFTER_LETTER = re.compile(rb" (?<=[A-Za-z] )")

_CANONICAL = {"NFC", "NFD"}
_CHARACTERWISE = _CANONICAL | {"NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer"}
_DROP_WHITESPACE = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
# Llama 3's and Qwen 2's. No alternative matches a letter and then a space, or looks behind.
_WORD_PATTERNS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]


class AddedToken(msgspec.Struct, frozen=True):
    content: str
    special: bool
    single_word: bool
    rstrip: bool


class Preprocessing(msgspec.Struct, frozen=True):
    """What a tokenizer.json says happens to text before the model sees it."""

    added_tokens: list[AddedToken]
    normalizer: dict[str, Any] | None
    pre_tokenizer: dict[str, Any] | None

    @classmethod
    def read(cls, data: bytes) -> "Preprocessing":
        return msgspec.json.decode(data, type=cls)


class Cutter:
    """Finds the safe cuts of UTF-8 text for one tokenizer."""

    def __init__(self, steps: Preprocessing) -> None:
        self._pattern = None if any(map(_spans_a_cut, steps.added_tokens)) else _pattern(steps)

    def after(self, text: bytes, position: int) -> int:
        """Returns the first cut at or after `position`, or the end of the text."""
        match = self._pattern and self._pattern.search(text, position)
        return match.start() if match else len(text)

    def before(self, text: bytes, position: int, floor: int) -> int:
        """Returns the last cut at or before `position`, or `floor` if that is later."""
        end = position + 1
        while self._pattern and end > floor:
            start = max(floor, end - 64)
            if matches := list(self._pattern.finditer(text, start, end)):
                return matches[-1].start()
            end = start
        return floor

    def pieces(self, text: bytes, size: int) -> Iterator[bytes]:
        """Yields the text in pieces that each end at the first cut past `size` bytes."""
        start = 0
        while start < len(text):
            end = self.after(text, start + size)
            yield text[start:end]
            start = end


def _spans_a_cut(token: AddedToken) -> bool:
    looks_left = token.single_word and token.content[:1].isspace()
    return token.rstrip or looks_left or bool(re.search(r"[^ \n\t\r]\s", token.content))


def _pattern(steps: Preprocessing) -> re.Pattern[bytes] | None:
    normalizers = {step["type"] for step in _flat(steps.normalizer, "normalizers")}
    splitters = _flat(steps.pre_tokenizer, "pretokenizers")
    while splitters and splitters[0]["type"] == "Digits":
        splitters.pop(0)  # It only adds splits, each decided by the two characters around it.
    if not splitters or normalizers - _CHARACTERWISE - {"Precompiled"}:
        return None
    first, *later = splitters
    # Later steps see one pre-token at a time, but this scheme asks if it starts the text.
    if any(step.get("prepend_scheme") == "first" for step in later):
        return None
    if first["type"] in _DROP_WHITESPACE:
        # A SentencePiece table may map a newline to anything.
        return _SPACE if "Precompiled" in normalizers else _SPACE_OR_NEWLINE
    if first["type"] == "ByteLevel" and first["use_regex"]:
        plain = normalizers <= _CANONICAL and not first["add_prefix_space"]
        return _SPACE_OR_NEWLINE if plain else _SPACE_AFTER_LETTER
    if first["type"] == "Metaspace" and first["split"]:
        return _SPACE_AFTER_LETTER
    if first["type"] == "Split" and first["behavior"] == "Isolated":
        return _SPACE_AFTER_LETTER if first["pattern"].get("Regex") in _WORD_PATTERNS else None
    return None


def _flat(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [leaf for inner in step[key] for leaf in _flat(inner, key)]
    return [step]
