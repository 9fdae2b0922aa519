"""A SentencePiece model file, run by its own library, whose ids are right by definition."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preshuffle.errors import UsageError
from preshuffle.tokenizing.engines import SENTENCEPIECE_BYTES, Encoded, flatten, too_long
from preshuffle.tokenizing.sentencepiece_cuts import BpeCutter, is_bpe

_PIECE_BYTES = 1 << 14
# Normalization can make a text 11 times as long, and still leave this within the limit.
_SURELY_FITS_BYTES = 1 << 20


class SentencePieceModel:
    """Describes, encodes and decodes with one model, on a single thread."""

    def __init__(self, name: str, data: bytes) -> None:
        self.data = data
        self._processor = _load(name, data)

    @property
    def roles(self) -> dict[str, int | None]:
        """The id of the "eos", "bos", "pad" and "mask" token."""
        model = self._processor
        ids = {"eos": model.eos_id(), "bos": model.bos_id(), "pad": model.pad_id()}
        masks = (i for i in map(self.token_id, ("[MASK]", "<mask>")) if i is not None)
        return {role: i if i >= 0 else None for role, i in ids.items()} | {
            "mask": next(masks, None)
        }

    @functools.cached_property
    def special_ids(self) -> tuple[int, ...]:
        controls = filter(self._processor.is_control, range(self.highest_id() + 1))
        named = (i for i in self.roles.values() if i is not None)
        return tuple(sorted({self._processor.unk_id(), *controls, *named}))

    def highest_id(self) -> int:
        return int(self._processor.vocab_size()) - 1

    def token(self, token_id: int) -> str:
        return str(self._processor.id_to_piece(token_id))

    def token_id(self, token: str) -> int | None:
        found: int = self._processor.piece_to_id(token)  # The id of <unk> for any other text.
        return found if self.token(found) == token else None

    def wrapping(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The file prescribes nothing around a text, so this is the usual EOS."""
        eos_id = self.roles["eos"]
        return (), () if eos_id is None else (eos_id,)

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        return flatten([self._encode_document(text) for text in texts])

    def decode(self, ids: list[int]) -> str:
        """Spells out control tokens such as EOS, which the library would drop."""
        highest = self.highest_id()
        runs = itertools.groupby((i for i in ids if i <= highest), self._processor.is_control)
        return "".join(
            "".join(map(self.token, run)) if control else self._processor.decode(list(run))
            for control, run in runs
        )

    @functools.cached_property
    def _cutter(self) -> BpeCutter | None:
        # A model that ends every text with a space would end every piece with one.
        appends = self._processor.normalize("a").endswith(("▁", " "))
        return BpeCutter(self._processor) if is_bpe(self.data) and not appends else None

    def _encode_document(self, text: bytes) -> NDArray[np.uint32]:
        if len(text) <= _PIECE_BYTES or self._cutter is None:
            return self._encode_whole(text)
        return np.concatenate(
            [
                self._encode_whole(lead + piece)[len(self._encode_whole(lead)) :]
                for lead, piece in self._cutter.pieces(text, _PIECE_BYTES)
            ]
        )

    def _encode_whole(self, text: bytes) -> NDArray[np.uint32]:
        if len(text) > _SURELY_FITS_BYTES:
            self._check_length(text)
        # The array is much smaller than a list, but older releases lack the call.
        encode = getattr(self._processor, "encode_as_numpy", self._processor.encode)
        return np.array(encode(text), np.uint32)

    def _check_length(self, text: bytes) -> None:
        """Memory follows the normalized length, which is measured a little at a time."""
        total = 0
        for start in range(0, len(text), _PIECE_BYTES):
            part = text[start : start + _PIECE_BYTES].decode(errors="ignore")
            total += len(self._processor.normalize(part).replace("▁", " ").encode())
            if total > SENTENCEPIECE_BYTES:
                raise too_long(text)


def _load(name: str, data: bytes) -> Any:
    try:
        import sentencepiece
    except ImportError:
        raise UsageError(
            f"tokenizer {name} is a SentencePiece model; run pip install sentencepiece"
        ) from None
    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(data)
    except (RuntimeError, OSError, ValueError) as error:
        raise UsageError(
            f"{name} is not a valid SentencePiece model (Llama 3's tokenizer.model is not one); "
            "set --tokenizer to a whole model file or to a tokenizer.json"
        ) from error
    return processor
