"""The record of a resolved tokenizer, as workers get it and the manifest keeps it."""

from typing import Literal

import msgspec

EngineName = Literal["gigatoken", "tokie", "reference"]
SENTENCEPIECE_FILE = "tokenizer.model"


class TokenizerSpec(msgspec.Struct, frozen=True):
    """With its file, all that is needed to encode and decode a dataset's text."""

    name: str
    revision: str | None
    """The commit, for a tokenizer from the Hub."""
    file: str
    """tokenizer.json, or tokenizer.model for a SentencePiece model."""
    hash: str
    """xxh3-128 of the file's bytes, in hex."""
    engine: EngineName
    highest_id: int
    """Added tokens included."""
    prefix: tuple[int, ...]
    """The ids put before each document."""
    suffix: tuple[int, ...]
    """The ids put after each document."""
    parse_special: bool
    """Whether a special token spelled out in a document becomes that token."""
    eos_id: int | None
    """The tokenizer's own, like the three below, whatever `prefix` and `suffix` hold."""
    bos_id: int | None
    pad_id: int | None
    mask_id: int | None
    special_ids: tuple[int, ...]
