"""Remembers resolved tokenizers between launches. A lost or damaged entry only costs time."""

import contextlib
import importlib.metadata
import os
from pathlib import Path

import msgspec
import xxhash

from preshuffle import storage
from preshuffle.formats.spec import TokenizerSpec
from preshuffle.tokenizing.sources import TOKENIZER, Source

_CHECKSUM_BYTES = 16


def key(source: Source, *settings: object) -> str:
    """Names all that a resolution depends on: files, settings, libraries and this very code."""
    libraries = ["tokenizers", "gigatoken", "tokie"]
    if source.is_sentencepiece:
        libraries = ["sentencepiece"]
    elif TOKENIZER not in source.files:
        libraries.append("transformers")
    code = sorted(Path(__file__).parent.glob("*.py"))
    facts = (
        source.name,
        source.revision,
        settings,
        sorted((file, xxhash.xxh3_128_hexdigest(data)) for file, data in source.files.items()),
        [_version(library) for library in libraries],
        [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in code],
    )
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(facts))


def load(key: str) -> tuple[TokenizerSpec, bytes] | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        entry = storage.read(_path(key))
        checksum, body = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if xxhash.xxh3_128_digest(body) == checksum:
            return msgspec.msgpack.decode(body, type=tuple[TokenizerSpec, bytes])
    return None


def store(key: str, spec: TokenizerSpec, data: bytes) -> None:
    body = msgspec.msgpack.encode((spec, data))
    with contextlib.suppress(OSError):
        storage.write(_path(key), xxhash.xxh3_128_digest(body), body)


def _path(key: str) -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "preshuffle", "tokenizers", key)


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
