"""The longest text each library is given in one piece. At its limit, each needs about 2 GB."""

import string

from preshuffle.errors import DataError

REFERENCE_BYTES = 16 << 20
SENTENCEPIECE_BYTES = 32 << 20
GIGATOKEN_BYTES = 64 << 20

# Each may become a pre-token of its own, which costs the reference several times a letter.
_SPLITTING = (string.digits + string.punctuation).encode()
_SPLITTING_WEIGHT = 4


def check_for_reference(text: bytes) -> None:
    if len(text) * _SPLITTING_WEIGHT > REFERENCE_BYTES:
        splitting = len(text) - len(text.translate(None, _SPLITTING))
        if len(text) + (_SPLITTING_WEIGHT - 1) * splitting > REFERENCE_BYTES:
            raise too_long(text)


def too_long(text: bytes) -> DataError:
    return DataError(
        f"a document has {len(text) / 1e6:.1f} MB, starting "
        f"{text[:40].decode(errors='ignore')!r}, that this tokenizer can only encode in one "
        "piece, which takes too much memory; set --split-long-docs, for example to 1000000"
    )
