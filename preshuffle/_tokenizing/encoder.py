"""Encodes documents in a worker."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preshuffle import _storage
from preshuffle._tokenizing.engines import Encoded, Engine, Reference, load_fast
from preshuffle._tokenizing.spec import TokenizerSpec


class Encoder:
    def __init__(self, spec: TokenizerSpec, data: bytes) -> None:
        self._spec = spec
        self._data = data

    @functools.cached_property
    def _reference(self) -> Reference:
        return Reference.load(self._data, self._spec.parse_special)

    @functools.cached_property
    def _engine(self) -> Engine:
        name = self._spec.engine
        return self._reference if name == "reference" else load_fast(name, self._data)

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        return self._engine(texts)

    def decode(self, ids: Sequence[int] | NDArray[np.integer[Any]]) -> str:
        decode = self._reference.tokenizer.decode
        return str(decode(np.asarray(ids).tolist(), skip_special_tokens=False))


@functools.cache
def load_encoder(spec: TokenizerSpec, url: str) -> Encoder:
    return Encoder(spec, _storage.read(url))
