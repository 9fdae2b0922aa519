"""Reads `documents/` and `spans/`, a file at a time, and each only if its checksum holds."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle import storage
from preshuffle.errors import DataError
from preshuffle.formats.layout import DOCUMENTS_FOLDER, SPANS_FOLDER, Split
from preshuffle.formats.parquet import ParquetFile
from preshuffle.formats.provenance import damaged_table, open_table
from preshuffle.formats.stages import Stage, stretches


class Document(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A row of `documents/`. `hash` is the XXH3-128 of its text. Only a run has a `stage`."""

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
    duplicate_of: int | None = None
    duplicate_stage: int | None = None
    similarity: float | None = None
    stage: str | None = None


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
    """One stage's two tables, without the spans after the fork. If it has none, they are empty."""

    def __init__(self, stage: Stage, run: Sequence[Stage]) -> None:
        self.stage, self._root, manifest = stage, stage.root, stage.manifest
        self._manifest, self._label = manifest, stage.name if len(run) > 1 else None
        evaluated = any(each.stage is stage for each in stretches(run, "validation"))
        chunks = [chunk for chunk in stage.layout.chunks() if chunk.batches.start in stage.batches]
        chunks += manifest.splits["validation"].layout.chunks() if evaluated else []
        self._spans = {chunk.spans_path for chunk in chunks}
        self._files = {file.path: file for file in manifest.files}
        self.exists = manifest.has(DOCUMENTS_FOLDER) and manifest.has(SPANS_FOLDER)

    def required(self) -> "Provenance":
        if not self.exists:
            raise DataError(
                f"{storage.shown(self._root)} has no documents/ and spans/ tables, so it does not "
                "know where its tokens came from; `preshuffle find` can search its rows"
            )
        return self

    def documents(self, **wanted: Collection[Any]) -> list[Document]:
        """Returns, in input order, the documents that have a wanted value in each named column."""
        found = [
            Document(
                hash=f"{row.pop('hash_high'):016x}{row.pop('hash_low'):016x}",
                stage=self._label,
                **row,
            )
            for row in self._select(self._paths(DOCUMENTS_FOLDER), wanted)
        ]
        return sorted(found, key=lambda each: each.document)

    def spans_of(self, documents: Collection[int]) -> list[Span]:
        """Returns the spans of these documents, in the order of the rows."""
        rows = self._select(self._paths(SPANS_FOLDER), {"document": documents})
        spans = (Span(**row) for row in rows)
        return [s for s in spans if s.split != "train" or s.batch_idx in self.stage.batches]

    def spans_in(self, split: Split, uids: Collection[int]) -> list[Span]:
        """Returns the spans that make up these rows, in order."""
        layout = self._manifest.splits[split].layout
        chunks = {layout.chunk_of(layout.batch_of(uid)) for uid in uids}
        paths = [layout.chunk(number).spans_path for number in sorted(chunks) if self.exists]
        return [Span(**row) for row in self._select(paths, {"uid": uids})]

    def scan(self, folder: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yields some columns of a whole table."""
        for parquet in self._open(self._paths(folder)):
            yield from (parquet.group(n, columns) for n in range(parquet.num_row_groups))

    def scan_spans(self) -> Iterator[tuple[Split, pa.Table]]:
        """Yields `batch_idx`, `document` and `length` of all spans, some of one split at a time."""
        for spans in self.scan(SPANS_FOLDER, ["split", "batch_idx", "document", "length"]):
            if len(spans) and spans["split"][0].as_py() == "validation":
                yield "validation", spans
            else:
                yield "train", spans.filter(pc.less(spans["batch_idx"], self.stage.batches.stop))

    def _paths(self, folder: str) -> list[str]:
        paths = [path for path in self._files if path.startswith(f"{folder}/") and self.exists]
        return [path for path in paths if folder != SPANS_FOLDER or path in self._spans]

    def _select(
        self, paths: Sequence[str], wanted: dict[str, Collection[Any]]
    ) -> Iterator[dict[str, Any]]:
        for parquet in self._open(paths if all(wanted.values()) else []):
            schema = parquet.schema_arrow
            sets = {n: pa.array(list(v), schema.field(n).type) for n, v in wanted.items()}
            for group in range(parquet.num_row_groups):
                if (matches := _matches(parquet, group, sets)) is not None:
                    yield from parquet.group(group).filter(matches).to_pylist()

    def _open(self, paths: Sequence[str]) -> Iterator[ParquetFile]:
        rows, counts = 0, self._manifest.accounts.documents
        for path in paths:
            parquet = open_table(self._root, self._files[path])
            rows += parquet.metadata.num_rows
            yield parquet
        # What a user's own step removed has no row.
        fits = 0 <= counts.listed - rows <= counts.dropped.get("removed", 0)
        if paths and paths == self._paths(DOCUMENTS_FOLDER) and not fits:
            raise damaged_table(
                self._root, DOCUMENTS_FOLDER, f"it has {rows:,} of {counts.listed:,} rows"
            )


def _matches(parquet: ParquetFile, group: int, sets: dict[str, pa.Array]) -> Any:
    """Marks the wanted rows of a row group, or returns None once it is clear that there is none."""
    matches = pa.scalar(True)
    for name, values in sets.items():
        index = parquet.schema_arrow.get_field_index(name)
        known = parquet.metadata.row_group(group).column(index).statistics
        if known is not None and known.has_min_max:
            bounds = pc.min_max(values).as_py()
            if bounds["max"] < known.min or bounds["min"] > known.max:
                return None
        matches = pc.and_(matches, pc.is_in(parquet.group(group, [name])[name], values))
        if not pc.any(matches).as_py():
            return None
    return matches
