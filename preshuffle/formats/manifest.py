"""manifest.json: what a dataset was made from, what it holds, and the accounts in between."""

from collections.abc import Iterable
from importlib import metadata
from typing import Any, Literal

import msgspec

from preshuffle import storage
from preshuffle.errors import DataError
from preshuffle.formats.layout import MANIFEST, Layout, Split

EngineName = Literal["gigatoken", "tokie", "reference"]
SENTENCEPIECE_FILE = "tokenizer.model"
FORMAT_VERSION = 1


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


class InputFile(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    url: str
    size: int
    version: str
    source: str
    checksum: str


class OutputFile(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A file of the dataset. A chunk's footer, which holds a checksum per batch, has its own."""

    path: str
    size: int
    checksum: str
    footer_checksum: str | None = None


class SplitSummary(msgspec.Struct, frozen=True, kw_only=True):
    layout: Layout
    batches: int
    tokens: int
    content_hash: str
    epoch_first_batches: list[int]


class SourceSummary(msgspec.Struct, frozen=True, kw_only=True):
    """What a source had for training, and what the training rows took of it."""

    documents: int
    tokens: int
    written: int
    asked_share: float
    achieved_share: float
    passes: float


class DocumentAccounts(msgspec.Struct, frozen=True, kw_only=True):
    records_read: int
    split_off: int
    kept: int
    held_out: int
    dropped: dict[str, int]
    repaired: int

    def imbalances(self) -> list[str]:
        went = self.kept + sum(self.dropped.values())
        return _imbalances("documents", self.records_read + self.split_off, went)


class TokenAccounts(msgspec.Struct, frozen=True, kw_only=True):
    tokens_in: int
    repeated: int
    overlap: int
    written: int
    left_over: int
    cut_off: int

    def imbalances(self) -> list[str]:
        went = self.written + self.left_over + self.cut_off
        return _imbalances("tokens", self.tokens_in + self.repeated + self.overlap, went)


class Accounts(msgspec.Struct, frozen=True, kw_only=True):
    documents: DocumentAccounts
    tokens: TokenAccounts

    def imbalances(self) -> list[str]:
        """Describes each account that does not balance."""
        return self.documents.imbalances() + self.tokens.imbalances()


def require_balance(accounts: Accounts | DocumentAccounts) -> None:
    if problems := accounts.imbalances():
        raise DataError(f"{problems[0]}; nothing was published")


def _imbalances(name: str, came: int, went: int) -> list[str]:
    problem = f"the accounts do not balance: {came:,} {name} came in and {went:,} are accounted for"
    return [] if came == went else [problem]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of manifest.json. docs/format.md describes each field."""

    format_version: int = FORMAT_VERSION
    build_id: str
    content_hash: str
    splits: dict[Split, SplitSummary]
    accounts: Accounts
    sources: dict[str, SourceSummary]
    settings: dict[str, Any]
    tokenizer: TokenizerSpec | None
    filters_checksum: str | None = None
    libraries: dict[str, str]
    files: list[OutputFile]
    inputs: list[InputFile]
    passed_over: list[str]

    def has(self, folder: str) -> bool:
        """Says whether the dataset has files in one of the folders that are optional."""
        return any(file.path.startswith(f"{folder}/") for file in self.files)


def versions(libraries: Iterable[str]) -> dict[str, str]:
    """Returns the version of each of the libraries that is installed."""
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in libraries}
    return {name: each.version for name, each in found.items() if each}


class _Versioned(msgspec.Struct):
    format_version: int


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"


def find_manifest(dataset: str) -> Manifest | None:
    """Returns the dataset's manifest, or None if it has none."""
    url = storage.join(dataset, MANIFEST)
    try:
        data = storage.read(url)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise DataError(f"{url} has format version {version}; upgrade preshuffle to read it")
        manifest = msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DataError(
            f"{url} is damaged or is not a preshuffle manifest ({error}); restore it, or build "
            "into another folder"
        ) from None
    for file in manifest.files:
        # These paths are read, and deleted by --overwrite.
        if {"", ".", ".."} & set(file.path.split("/")):
            raise DataError(f"{url} is damaged: it lists {file.path!r}, outside the dataset")
    return manifest


def read_manifest(dataset: str) -> Manifest:
    manifest = find_manifest(dataset)
    if manifest is None:
        raise DataError(
            f"{dataset} has no {MANIFEST}: it is not a dataset, or its build did not finish; "
            "an interrupted build resumes when run again"
        )
    return manifest
