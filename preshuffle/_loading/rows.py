"""Rows in memory: their tokens end to end, and the length of each."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from preshuffle._arrays import Ints, Tokens, gather, offsets


class Rows(msgspec.Struct, frozen=True):
    tokens: Tokens
    lengths: Ints

    @classmethod
    def join(cls, pieces: Sequence["Rows"]) -> "Rows":
        if len(pieces) == 1:
            return pieces[0]
        return cls(
            np.concatenate([piece.tokens for piece in pieces]),
            np.concatenate([piece.lengths for piece in pieces]),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def cut(self, start: int, stop: int) -> "Rows":
        """Returns rows `start` to `stop`, or to the end, without copying."""
        lengths = self.lengths[start:stop]
        first = int(self.lengths[:start].sum())
        return Rows(self.tokens[first : first + int(lengths.sum())], lengths)

    def take(self, numbers: Ints) -> "Rows":
        if len(numbers) and (np.diff(numbers) == 1).all():
            return self.cut(int(numbers[0]), int(numbers[-1]) + 1)
        lengths = self.lengths[numbers]
        return Rows(gather(self.tokens, offsets(self.lengths)[numbers], lengths), lengths)

    def filled(self, width: int) -> NDArray[np.bool_]:
        """Says which places of `padded` hold a token."""
        return np.arange(width) < self.lengths[:, None]

    def padded(self, width: int, pad_id: int, dtype: Any) -> NDArray[Any]:
        """Returns a new array with a line per row, padded on the right."""
        if (self.lengths == width).all():
            return self.tokens.astype(dtype).reshape(len(self), width)
        result = np.full((len(self), width), pad_id, dtype)
        result[self.filled(width)] = self.tokens
        return result
