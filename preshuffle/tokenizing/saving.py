"""Writes the tokenizer_config.json with which AutoTokenizer opens a dataset's tokenizer."""

from typing import Any

import msgspec

from preshuffle.formats.manifest import SENTENCEPIECE_FILE, TokenizerSpec

# transformers' class for GPT-NeoX names it, and the tokenizer's own files do not.
_NEOX_PADDING = "<|padding|>"


class _File(msgspec.Struct):
    added_tokens: list[dict[str, Any]] = []


def tokenizer_config(spec: TokenizerSpec, data: bytes) -> bytes:
    """Names the class that runs the file `data` as it is, and the special tokens."""
    fields: dict[str, Any] = {"tokenizer_class": "SentencePieceBackend", **dict(spec.named_tokens)}
    if spec.file != SENTENCEPIECE_FILE:
        added = msgspec.json.decode(data, type=_File).added_tokens
        special = [token["content"] for token in added if token["special"]]
        fields["tokenizer_class"] = "PreTrainedTokenizerFast"
        if _NEOX_PADDING in special:
            fields.setdefault("pad_token", _NEOX_PADDING)
        fields["extra_special_tokens"] = [each for each in special if each not in fields.values()]
    return msgspec.json.format(msgspec.json.encode(fields)) + b"\n"
