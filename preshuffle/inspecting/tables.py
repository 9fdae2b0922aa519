"""Reads `documents/` and `spans/`, a row group at a time."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from preshuffle import storage
from preshuffle.errors import DataError
from preshuffle.formats.layout import DOCUMENTS_FOLDER, SPANS_FOLDER, Split
from preshuffle.formats.manifest import Manifest
from preshuffle.formats.provenance import spans_path


class Document(msgspec.Struct, frozen=True, kw_only=True):
    """A row of `documents/`. `hash` is the XXH3-128 of its text."""

    document: int
    file: str
    line: int
    source: str
    id: str | None
    hash: str
    tokens: int
    split: Split | None
    dropped: str | None
    detail: str | None


class Span(msgspec.Struct, frozen=True, kw_only=True):
    """A row of `spans/`."""

    split: Split
    uid: int
    batch_idx: int
    position: int
    length: int
    document: int
    offset: int
    epoch: int


class Provenance:
    """A dataset's two tables. If it has none, they read as empty."""

    def __init__(self, root: str, manifest: Manifest) -> None:
        self._root = root
        self._manifest = manifest
        self.exists = manifest.has(DOCUMENTS_FOLDER) and manifest.has(SPANS_FOLDER)

    def documents(self, **wanted: Collection[Any]) -> list[Document]:
        """Returns, in input order, the documents that have a wanted value in each named column."""
        found = [
            Document(hash=f"{row.pop('hash_high'):016x}{row.pop('hash_low'):016x}", **row)
            for row in self._select(self._paths(DOCUMENTS_FOLDER), wanted)
        ]
        return sorted(found, key=lambda each: each.document)

    def spans_of(self, documents: Collection[int]) -> list[Span]:
        """Returns the spans of these documents, in the order of the rows."""
        rows = self._select(self._paths(SPANS_FOLDER), {"document": documents})
        return [Span(**row) for row in rows]

    def spans_in(self, split: Split, uids: Collection[int]) -> list[Span]:
        """Returns the spans that make up these rows, in order."""
        layout = self._manifest.splits[split].layout
        chunks = {uid // layout.batch_size // layout.batches_per_chunk for uid in uids}
        paths = [spans_path(layout.chunk(number)) for number in sorted(chunks) if self.exists]
        return [Span(**row) for row in self._select(paths, {"uid": uids})]

    def scan(self, folder: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yields some columns of a whole table."""
        for path in self._paths(folder):
            with self._open(path) as parquet:
                for group in range(parquet.num_row_groups):
                    yield parquet.read_row_group(group, columns)

    def _paths(self, folder: str) -> list[str]:
        return [file.path for file in self._manifest.files if file.path.startswith(f"{folder}/")]

    def _select(
        self, paths: Sequence[str], wanted: dict[str, Collection[Any]]
    ) -> Iterator[dict[str, Any]]:
        for path in paths if all(wanted.values()) else []:
            with self._open(path) as parquet:
                schema = parquet.schema_arrow
                sets = {n: pa.array(list(v), schema.field(n).type) for n, v in wanted.items()}
                for group in range(parquet.num_row_groups):
                    if (matches := _matches(parquet, group, sets)) is not None:
                        yield from parquet.read_row_group(group).filter(matches).to_pylist()

    @contextlib.contextmanager
    def _open(self, path: str) -> Iterator[pq.ParquetFile]:
        url = storage.join(self._root, path)
        with storage.open_read(url) as file:
            try:
                yield pq.ParquetFile(file)
            except (pa.ArrowException, OSError) as error:
                # Arrow reports bad bytes as an OSError without a number.
                if getattr(error, "errno", None):
                    raise
                raise DataError(
                    f"{storage.shown(url)} is damaged ({str(error).splitlines()[0]}); "
                    "run `preshuffle verify`"
                ) from None


def _matches(parquet: pq.ParquetFile, group: int, sets: dict[str, pa.Array]) -> Any:
    """Marks the wanted rows of a row group, or returns None once it is clear that there is none."""
    matches = pa.scalar(True)
    for name, values in sets.items():
        index = parquet.schema_arrow.get_field_index(name)
        known = parquet.metadata.row_group(group).column(index).statistics
        if known is not None and known.has_min_max:
            bounds = pc.min_max(values).as_py()
            if bounds["max"] < known.min or bounds["min"] > known.max:
                return None
        matches = pc.and_(matches, pc.is_in(parquet.read_row_group(group, [name])[name], values))
        if not pc.any(matches).as_py():
            return None
    return matches
