"""Where two datasets differ. Batches whose checksums agree are not read."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from preshuffle import options
from preshuffle.arrays import Ints, column, offsets
from preshuffle.building.settings import DATA_GROUPS, Settings
from preshuffle.formats.layout import DOCUMENTS_FOLDER, SPLITS, Split
from preshuffle.formats.manifest import Manifest, as_recorded
from preshuffle.formats.provenance import open_table
from preshuffle.inspecting.opening import Opened, Section
from preshuffle.inspecting.tables import Document, Provenance
from preshuffle.loading.rows import Rows

_NONE = np.zeros(0, np.int64)
_KEPT = np.dtype([("high", "u8"), ("low", "u8"), ("stage", "i2"), ("document", "i8")])


class ChangedRows(NamedTuple):
    """What differs in a split, or is in only one of the two. `rows` has the size of each."""

    changed_batches: Ints
    changed_uids: Ints
    rows: tuple[int, int]


class Exclusive(NamedTuple):
    """The kept documents whose text the other dataset did not keep: how many, and the first few."""

    total: int
    first: list[Document]


@dataclass(frozen=True)
class Difference:
    """`documents` has those of each dataset, unless one of them has no provenance."""

    settings: dict[str, tuple[Any, Any]]
    splits: dict[Split, ChangedRows]
    documents: tuple[Exclusive, Exclusive] | None

    def __bool__(self) -> bool:
        rows = any(len(each.changed_batches) for each in self.splits.values())
        return rows or bool(self.settings) or any(each.total for each in self.documents or ())


def diff(a: Opened, b: Opened, limit: int) -> Difference:
    splits = {split: _changed_rows(a.sections(split), b.sections(split)) for split in SPLITS}
    ours, theirs = (_settings(each.run[-1].manifest) if each.run else {} for each in (a, b))
    if a.run and b.run and ours.pop("tokenizer_hash") == theirs.pop("tokenizer_hash"):
        theirs["tokenizer"] = ours["tokenizer"]
    elif a.run and b.run and ours["tokenizer"] == theirs["tokenizer"]:
        theirs["tokenizer"] = f"another {ours['tokenizer']}"
    pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs if ours and theirs}
    settings = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    return Difference(settings, splits, _exclusive_documents(a, b, limit))


def _settings(manifest: Manifest) -> dict[str, Any]:
    """An earlier release did not record the settings that it lacked."""
    defaults = {} if manifest.is_replay else as_recorded(options.values(Settings(), *DATA_GROUPS))
    spec = manifest.tokenizer
    own = {"tokenizer": spec and spec.name, "tokenizer_hash": spec and spec.hash}
    return defaults | manifest.settings | own | {"tokenizer_revision": None}


def _changed_rows(ours: list[Section], theirs: list[Section]) -> ChangedRows:
    uids, batches = [_NONE], [_NONE]
    for own, other in (ours, theirs), (theirs, ours):
        held = range(other[0].uids.start, other[-1].uids.stop) if other else range(0)
        for section in own:
            start, stop = section.uids.start, section.uids.stop
            uids += [
                np.arange(start, min(stop, held.start)),
                np.arange(max(start, held.stop), stop),
            ]
    for a, b in itertools.product(ours, theirs):
        uids += _compare(a, b)
        batches += _reshaped(a, b)
    changed = np.unique(np.concatenate(uids))
    for section in *ours, *theirs:
        within = changed[slice(*changed.searchsorted([section.uids.start, section.uids.stop]))]
        batches.append(np.unique(section.layout.batch_of(within)))
    sizes = [sum(len(each.uids) for each in sections) for sections in (ours, theirs)]
    return ChangedRows(np.unique(np.concatenate(batches)), changed, (sizes[0], sizes[1]))


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _reshaped(a: Section, b: Section) -> list[Ints]:
    """The same rows in batches of another size are other batches."""
    if not (uids := _common(a.uids, b.uids)):
        return []
    ends = [[each.layout.batch_of(uid) for uid in (uids[0], uids[-1])] for each in (a, b)]
    if a.layout.batch_size == b.layout.batch_size and ends[0] == ends[1]:
        return []
    return [np.arange(first, last + 1) for first, last in ends]


def _compare(a: Section, b: Section) -> Iterator[Ints]:
    """Yields the uids that both have, with other tokens."""
    shared = _common(a.uids, b.uids)
    same_files = _file_checksums(a) & _file_checksums(b)
    for chunk in (c for c in a.chunks if (c.path, c.uids) not in {each[:2] for each in same_files}):
        for batch in chunk.batches if _common(chunk.uids, shared) else ():
            uids = _common(a.layout.uids(range(batch, batch + 1)), shared)
            known = uids and batch in b.batches and a.reader.checksum(batch)
            if uids and not (known and known == b.reader.checksum(batch)):
                yield uids.start + np.flatnonzero(_differing(_read(a, uids), _read(b, uids)))


def _file_checksums(section: Section) -> set[tuple[str, range, str]]:
    files = (
        {file.path: file.checksum for file in section.stage.manifest.files} if section.stage else {}
    )
    return {(c.path, c.uids, files[c.path]) for c in section.chunks if c.path in files}


def _read(section: Section, uids: range) -> Rows:
    shift = section.reader.catalog.uid_shift
    return section.reader.read(uids.start - shift, uids.stop - shift)


def _differing(a: Rows, b: Rows) -> NDArray[np.bool_]:
    differs = a.lengths != b.lengths
    if len(alike := np.flatnonzero(~differs)):
        a, b = a.take(alike), b.take(alike)
        differs[
            alike[
                offsets(a.lengths).searchsorted(np.flatnonzero(a.tokens != b.tokens), "right") - 1
            ]
        ] = True
    return np.asarray(differs)


def _exclusive_documents(a: Opened, b: Opened, limit: int) -> tuple[Exclusive, Exclusive] | None:
    stages = [*a.run, *b.run]
    if not (a.run and b.run and all(each.manifest.has(DOCUMENTS_FOLDER) for each in stages)):
        return None
    files = [{f.checksum for s in each.run for f in s.manifest.files} for each in (a, b)]
    ours, theirs = (_kept(each, files[0] & files[1]) for each in (a, b))
    both = np.concatenate([ours, theirs])
    # The nth copy of a text in one pairs off with the nth in the other.
    order = np.lexsort([both["low"], both["high"]])
    texts = np.cumsum(
        np.append(True, (np.diff(both["high"][order]) != 0) | (np.diff(both["low"][order]) != 0))
    )[: len(both)]
    is_theirs = order >= len(ours)
    found = []
    for opened, own in (a, ~is_theirs), (b, is_theirs):
        rank = np.arange(own.sum()) - texts[own].searchsorted(texts[own])
        others = np.bincount(texts[~own], minlength=len(both) + 1)[texts[own]]
        found.append(_describe(opened, both[order[own][rank >= others]], limit))
    return found[0], found[1]


def _kept(opened: Opened, shared: set[str]) -> NDArray[Any]:
    found = [np.zeros(0, _KEPT)]
    for number, stage in enumerate(opened.run):
        for file in stage.manifest.files_in(DOCUMENTS_FOLDER):
            parquet = None if file.checksum in shared else open_table(stage.root, file)
            for group in range(parquet.num_row_groups) if parquet else ():
                assert parquet
                table = parquet.group(group, ["hash_high", "hash_low", "document", "split"])
                table = table.filter(table["split"].is_valid())
                high, low, documents = (column(table, name) for name in table.column_names[:3])
                found.append(
                    np.rec.fromarrays([high, low, np.full(len(table), number), documents], _KEPT)
                )
    return np.concatenate(found)


def _describe(opened: Opened, documents: NDArray[Any], limit: int) -> Exclusive:
    first = documents[np.lexsort([documents["document"], documents["stage"]])[:limit]]
    described = []
    for number, stage in enumerate(opened.run):
        wanted = first["document"][first["stage"] == number].tolist()
        described += Provenance(stage, opened.run).documents(document=wanted)
    return Exclusive(len(documents), described)
