"""Decodes rows by the batch."""

import functools
import itertools
from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa

from preshuffle import storage
from preshuffle.arrays import Tokens
from preshuffle.errors import DataError
from preshuffle.formats.layout import TOKENIZER_FOLDER
from preshuffle.formats.manifest import SENTENCEPIECE_FILE, Manifest, TokenizerSpec
from preshuffle.tokenizing.encoder import Encoder, load_encoder


class Decoder:
    """Gives the text that the tokenizer's own library gives, special tokens spelled out.

    A character whose bytes are cut by the edge of a row becomes U+FFFD.
    """

    def __init__(self, spec: TokenizerSpec, encoder: Encoder) -> None:
        self._spec, self._encoder = spec, encoder

    def decode(self, ids: Tokens) -> str:
        return self._encoder.decode(ids)

    def decode_rows(self, rows: Sequence[Tokens]) -> list[str]:
        if self._token_bytes is None:
            return [self.decode(row) for row in rows]
        return [_joined(self._token_bytes.take(row)).decode(errors="replace") for row in rows]

    def as_stored(self, text: str) -> str:
        """Returns `text` as it comes back from tokens: in lower case, say, for an uncased model."""
        ids = self._encoder.encode([text.encode()])[0]
        # One unknown character would otherwise stand for any other.
        if np.isin(ids, self._spec.special_ids).any():
            return text
        stored = self.decode(ids)
        return (stored.strip() if text == text.strip() else stored) or text

    @functools.cached_property
    def _token_bytes(self) -> pa.Array | None:
        """The bytes of each id, if decoding only joins them. That is many times faster."""
        if self._spec.file == SENTENCEPIECE_FILE:
            return None
        tokenizer = self._encoder.reference.tokenizer
        if type(tokenizer.decoder).__name__ != "ByteLevel":
            return None
        tokens = map(tokenizer.id_to_token, range(self._spec.highest_id + 1))
        return pa.array([_bytes_of(token or "") for token in tokens], pa.binary())


_shared = functools.lru_cache(maxsize=4)(Decoder)


def load_decoder(spec: TokenizerSpec, url: str) -> Decoder:
    # Only phrases are encoded here, for which no fast engine is worth loading.
    return _shared(spec, load_encoder(msgspec.structs.replace(spec, engine="reference"), url))


def dataset_decoder(root: str, manifest: Manifest) -> Decoder:
    spec = manifest.tokenizer
    if spec is None:
        raise DataError(
            f"{storage.shown(root)} was made from token files and has no tokenizer, so its rows "
            "cannot be read as text; `preshuffle show` prints their ids"
        )
    return load_decoder(spec, storage.join(root, TOKENIZER_FOLDER, spec.file))


def _joined(pieces: pa.Array) -> bytes:
    _, ends, data = pieces.buffers()
    return bytes(data[: int(np.frombuffer(ends, np.int32)[len(pieces)])])


def _alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells a visible byte as itself, and the others from U+0100 on."""
    spare = itertools.count(0x100)
    return {
        chr(byte if chr(byte).isprintable() and byte != 0x20 else next(spare)): byte
        for byte in range(0x100)
    }


_BYTE_OF = _alphabet()


def _bytes_of(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:
        # An added token is plain text.
        return token.encode()
