"""The token store: blocks of tokens, their indexes, and the receipts that vouch for them."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from preshuffle import storage
from preshuffle.arrays import Tokens, from_bytes, to_bytes
from preshuffle.errors import DataError
from preshuffle.formats.hashing import ChecksumWriter, checksum, file_checksum

# One row per record, in input order. A dropped record has a reason and no tokens.
INDEX_SCHEMA = pa.schema(
    {
        "hash_high": pa.uint64(),
        "hash_low": pa.uint64(),
        "length": pa.int64(),
        "file": pa.string(),
        "line": pa.int64(),
        "source": pa.string(),
        "id": pa.string(),
        "dropped": pa.string(),
        "detail": pa.string(),
    }
)


class Block(msgspec.Struct, frozen=True, array_like=True):
    """The tokens of consecutive documents, end to end in `name`.tokens, and `name`.index."""

    name: str
    number: int
    records: int
    tokens: int
    tokens_checksum: str
    index_checksum: str


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    """Says that a task is finished, and what it read and stored."""

    blocks: list[Block]
    shard_checksums: list[str]
    records_read: int
    split_off: int
    repaired: int
    # Those of the fields asked for that some record has.
    fields_found: list[str]


def write_block(store: str, name: str, number: int, tokens: list[Tokens], index: pa.Table) -> Block:
    with storage.open_write(storage.join(store, f"{name}.tokens")) as file:
        writer = ChecksumWriter(file)
        for piece in tokens:
            writer.write(piece.data.cast("B"))
    encoded = to_bytes(index)
    storage.write(storage.join(store, f"{name}.index"), encoded)
    count = sum(map(len, tokens))
    return Block(name, number, len(index), count, writer.checksum, checksum(encoded))


def read_tokens(store: str, block: Block, token_type: np.dtype[Any]) -> Tokens:
    url = storage.join(store, f"{block.name}.tokens")
    return np.frombuffer(read_checked(url, block.tokens_checksum), token_type)


def read_index(store: str, block: Block) -> pa.Table:
    url = storage.join(store, f"{block.name}.index")
    return from_bytes(read_checked(url, block.index_checksum))


def read_checked(url: str, expected: str) -> bytes:
    try:
        data = storage.read(url)
    except FileNotFoundError:
        raise damaged_scratch(url) from None
    if checksum(data) != expected:
        raise damaged_scratch(url)
    return data


def damaged_scratch(url: str) -> DataError:
    return DataError(f"the scratch file {url} was damaged or removed; run again to redo it")


def write_receipt(url: str, receipt: Receipt) -> None:
    body = msgspec.json.encode(receipt)
    storage.write(url, checksum(body).encode(), b"\n", body)


def find_receipt(url: str, store: str) -> Receipt | None:
    """Returns the receipt if it, and every file that it names, is there and undamaged."""
    try:
        expected, _, body = storage.read(url).partition(b"\n")
        if checksum(body).encode() != expected:
            return None
        receipt = msgspec.json.decode(body, type=Receipt)
        whole = all(
            file_checksum(storage.join(store, f"{block.name}.{kind}")) == expected_checksum
            for block in receipt.blocks
            for kind, expected_checksum in [
                ("tokens", block.tokens_checksum),
                ("index", block.index_checksum),
            ]
        )
    except FileNotFoundError:
        return None
    return receipt if whole else None
