"""Where a text can be cut so that a SentencePiece model gives its parts the ids of the whole.

BPE only joins neighbours into a token of its vocabulary, so it never joins two characters that
no token holds side by side. A unigram model has no safe cut at all: it settles ties by the
rounding of a score that it sums from the start of the text.
"""

from collections.abc import Iterator
from typing import Any

from google.protobuf.empty_pb2 import Empty  # type: ignore[import-untyped]
from google.protobuf.unknown_fields import UnknownFieldSet  # type: ignore[import-untyped]

_TRAINER_SPEC_FIELD = 2
_MODEL_TYPE_FIELD = 3
_BPE = 2
_NORMALIZER_SPEC_FIELD = 3
_RULES_FIELD = 2
_REMOVES_SPACES_FIELD = 4
# Far more characters than a normalization rule looks at.
_CONTEXT = 32
_WINDOW_BYTES = 1024


class BpeCutter:
    """Finds the safe cuts of UTF-8 text for one BPE model."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._normalize = processor.normalize
        tokens = processor.id_to_piece(list(range(processor.vocab_size())))
        self._pairs = {token[i : i + 2] for token in tokens for i in range(len(token) - 1)}

    def pieces(self, text: bytes, size: int) -> Iterator[tuple[bytes, bytes]]:
        """Yields each piece of about `size` bytes, after the character that precedes it.

        The model treats the start of a text specially. So a piece is to be encoded behind that
        character, whose own ids are then dropped.
        """
        start, lead = 0, b""
        # Only a window is searched at each step, so that a text with no cut is passed quickly.
        for position in range(size, len(text), size):
            if cut := self._cut(text, position, min(size, _WINDOW_BYTES)):
                end, last = cut
                yield lead, text[start:end]
                start, lead = end, last
        yield lead, text[start:]

    def _cut(self, text: bytes, position: int, width: int) -> tuple[int, bytes] | None:
        """Returns a cut within `width` bytes of `position`, and the character before it."""
        while position < len(text) and text[position] & 0xC0 == 0x80:
            position += 1
        window = text[position : position + width].decode(errors="ignore")
        spelled = window.replace(" ", "▁")
        for i in range(_CONTEXT, len(window) - _CONTEXT):
            if spelled[i - 1 : i + 1] in self._pairs or window[i - 1].isspace():
                continue
            if self._separates(window[i - _CONTEXT : i], window[i : i + _CONTEXT]):
                return position + len(window[:i].encode()), window[i - 1].encode()
        return None

    def _separates(self, left: str, right: str) -> bool:
        """Whether neither normalization nor a token reaches from `left` into `right`."""
        before, lead = self._normalize(left), self._normalize(left[-1])
        after = self._normalize(left[-1] + right)
        if not (lead and before[-1:] == lead[-1] and after.startswith(lead) and after != lead):
            return False
        # A run of unknown characters is one token, and this one may be unknown only when alone.
        if self._processor.encode(left[-1])[-1] == self._processor.unk_id():
            return False
        after = after[len(lead) :]
        joined = lead[-1] + after[0] in self._pairs
        return not joined and bool(self._normalize(left + right) == before + after)


def is_bpe(model: bytes) -> bool:
    """Reads the model's type from the file.

    The library has no call for it, and its protobuf module imports only with a recent runtime.
    """
    trainer = b"".join(_values(model, _TRAINER_SPEC_FIELD))
    return _values(trainer, _MODEL_TYPE_FIELD)[-1:] == [_BPE]


def keeps_text(model: bytes) -> bool:
    """Whether the model has no rules of normalization, and keeps every space, as Llama 2's."""
    spec = b"".join(_values(model, _NORMALIZER_SPEC_FIELD))
    return not any(_values(spec, _RULES_FIELD)) and _values(spec, _REMOVES_SPACES_FIELD)[-1:] == [0]


def _values(message: bytes, number: int) -> list[Any]:
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]
