"""Runs a SentencePiece BPE model on each distinct word only once.

BPE only joins neighbours into a token of its vocabulary. So normalized text falls apart into words
wherever no token holds two bytes side by side, and a word has the same ids in any text.
"""

import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from preshuffle.arrays import offsets
from preshuffle.tokenizing.engines import Encoded

SPACE = "▁".encode()
# Appended to a model, these fields of its normalizer's spec turn normalization off.
NO_NORMALIZATION = b"\x1a\x06\x12\x00\x18\x00\x20\x00"
# The words that are remembered may take this much memory. Then all are forgotten.
_MOST_BYTES = 128 << 20
_BYTES_PER_ENTRY = 150


class WordEncoder:
    """Takes a processor that does not normalize."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._known: dict[bytes, bytes] = {}
        self._size = 0
        tokens = processor.id_to_piece(list(range(processor.vocab_size())))
        spelled = (t for i, t in enumerate(tokens) if not processor.is_byte(i))
        # No text has the byte 0xFF. With a space for each ▁, a word's start is one byte.
        data = b"\xff".join(token.encode() for token in spelled).replace(SPACE, b" ")
        self._is_cut = np.ones(2**16, bool)
        self._is_cut[_pairs(data)] = False
        self._is_cut[0x8000:0xC000] = False  # The second byte continues a character.

    def __call__(self, texts: Sequence[bytes]) -> Encoded:
        """Takes normalized texts, with a space for each ▁."""
        data, bounds = b"".join(texts), offsets(np.fromiter(map(len, texts), np.int64))
        if not data:
            return np.empty(0, np.uint32), np.zeros(len(texts), np.int64)
        is_start = np.empty(len(data) + 1, bool)
        self._is_cut.take(_pairs(data), out=is_start[1:-1], mode="wrap")
        is_start[bounds] = True
        starts = np.flatnonzero(is_start)
        buffers = [None, pa.py_buffer(starts), pa.py_buffer(data)]
        words = pa.Array.from_buffers(pa.large_binary(), len(starts) - 1, buffers)
        words = words.dictionary_encode()
        distinct = self._look_up(words.dictionary.to_numpy(zero_copy_only=False).tolist())
        _, ends, values = distinct.take(words.indices).buffers()
        firsts = np.frombuffer(ends, np.int64)[np.searchsorted(starts, bounds)] // 4
        return self._join_unknowns(np.frombuffer(values, np.uint32, firsts[-1]), firsts)

    def _look_up(self, words: list[bytes]) -> pa.Array:
        """Returns each word's ids, as bytes."""
        if self._size > _MOST_BYTES:
            self._known, self._size = {}, 0
        found = list(map(self._known.get, words))
        new = [at for at, ids in enumerate(found) if ids is None]
        encoded = self._processor.encode([words[at] for at in new], num_threads=1)
        for at, ids in zip(new, encoded, strict=True):
            self._known[words[at]] = found[at] = array.array("I", ids).tobytes()
            self._size += _BYTES_PER_ENTRY + len(words[at]) + 4 * len(ids)
        return pa.array(found, pa.large_binary())

    def _join_unknowns(self, ids: NDArray[np.uint32], firsts: NDArray[np.int64]) -> Encoded:
        """A run of unknown characters is one token, however many words it spans."""
        unknown = np.flatnonzero(ids == self._processor.unk_id())
        repeats = np.setdiff1d(unknown[1:][np.diff(unknown) == 1], firsts)
        if len(repeats):
            ids, firsts = np.delete(ids, repeats), firsts - np.searchsorted(repeats, firsts)
        return ids, np.diff(firsts)


def _pairs(data: bytes) -> NDArray[np.uint16]:
    """Returns each byte and the next as one number: 01 02 03 gives 0x0201 and 0x0302."""
    return np.ndarray(len(data) - 1, "<u2", data, strides=(1,))
