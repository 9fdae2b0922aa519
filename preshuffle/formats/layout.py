"""The schema, the file names and the batch-to-file arithmetic, for writer and readers alike."""

import re
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa

from preshuffle.formats.metadata import Count, Positive, TokenId

Split = Literal["train", "validation"]
_MOST_ROW_GROUPS = 2**15 - 1
SPLITS: tuple[Split, ...] = ("train", "validation")
FOLDERS: dict[Split, str] = {"train": "data", "validation": "validation"}
MANIFEST = "manifest.json"
TOKENIZER_FOLDER, DOCUMENTS_FOLDER, SPANS_FOLDER = "tokenizer", "documents", "spans"
TOKENIZER_CONFIG = f"{TOKENIZER_FOLDER}/tokenizer_config.json"
DETOKENIZED_FOLDER = "detokenized"
INDEX_MAPS_FOLDER = "idxmaps-npy"
# Hidden, so that no reader of the dataset takes scratch files for data.
SCRATCH_FOLDER = ".preshuffle"
JOURNAL = "journal.json"
# By folder, the names that a dataset uses or that a reader's glob would take for its files.
OWN_PATH = {
    **dict.fromkeys(
        [*FOLDERS.values(), DOCUMENTS_FOLDER, SPANS_FOLDER, DETOKENIZED_FOLDER],
        re.compile(r"[^/]*\.parquet"),
    ),
    TOKENIZER_FOLDER: re.compile(r"tokenizer(_config)?\.(json|model)"),
}
# The path of any file that a manifest can list.
DATASET_PATH = re.compile(
    r"(?:(?:data|detokenized)/train-|(?:validation|detokenized)/validation-|documents/|spans/[tv])"
    r"[0-9]{6,20}\.parquet|tokenizer/tokenizer(?:\.json|\.model|_config\.json)"
    r"|idxmaps-npy/[^/\0]+_idx\.npy"
)
PUBLISHED_PATHS = f"{DATASET_PATH.pattern}|{re.escape(MANIFEST)}"
TEXT_SCHEMA = pa.schema({"uid": pa.int64(), "batch_idx": pa.int64(), "text": pa.string()})


def token_type(highest_id: int) -> np.dtype[Any]:
    return np.dtype("<u2" if highest_id < 2**16 else "<i4")


class Chunk(msgspec.Struct, frozen=True):
    """One output file: its path within the dataset, and the batches and rows it holds."""

    path: str
    batches: range
    uids: range

    @property
    def text_path(self) -> str:
        return f"{DETOKENIZED_FOLDER}/{self.path.rpartition('/')[2]}"

    @property
    def spans_path(self) -> str:
        """t001000 for train-001000. With the whole word, `datasets` would take it for a chunk."""
        split, _, rest = self.path.rpartition("/")[2].partition("-")
        return f"{SPANS_FOLDER}/{split[0]}{rest}"


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    """The shape of one split."""

    split: Split
    rows: Count
    row_length: Positive
    batch_size: Positive
    batches_per_chunk: Positive
    highest_id: TokenId
    short_rows: bool = False

    @property
    def batches(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def chunk_count(self) -> int:
        return -(-self.batches // self.batches_per_chunk)

    @property
    def schema(self) -> pa.Schema:
        tokens = pa.list_(pa.from_numpy_dtype(token_type(self.highest_id)))
        return pa.schema({"uid": pa.int64(), "batch_idx": pa.int64(), "token_ids": tokens})

    @property
    def row_lengths(self) -> range:
        return range(1 if self.short_rows else self.row_length, self.row_length + 1)

    def uids(self, batches: range) -> range:
        size = self.batch_size
        return range(batches.start * size, min(batches.stop * size, self.rows))

    def chunk(self, number: int) -> Chunk:
        """Returns chunk `number`, which is named after the checkpoint that has seen all of it.

        With 2,187 batches, 1,000 to a chunk: train-001000, train-002000 and train-002187.
        """
        first = number * self.batches_per_chunk
        batches = range(first, min(first + self.batches_per_chunk, self.batches))
        width = max(6, len(str(self.batches)))
        path = f"{FOLDERS[self.split]}/{self.split}-{batches.stop:0{width}}.parquet"
        return Chunk(path, batches, self.uids(batches))

    def chunks(self) -> list[Chunk]:
        return [self.chunk(number) for number in range(self.chunk_count)]


def layout_warnings(batches_per_chunk: int, steps: int | None) -> list[str]:
    """A batch is a row group."""
    if min(batches_per_chunk, steps or batches_per_chunk) <= _MOST_ROW_GROUPS:
        return []
    return [
        f"some Parquet readers, such as the Hub's viewer, refuse a chunk of over "
        f"{_MOST_ROW_GROUPS:,} batches; lower --batches-per-chunk"
    ]
