"""`lookup/` says where in the other tables to look, so that a question need not read them all.

It is sorted by `key`, 40 bits of a hash. The key of a text, an id or a file's line has as its
`place` a page of `documents/`: the numbers of 2,048 documents. The key of a document's number has
each row that holds it. Keys may collide, so a place is only a candidate.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle.arrays import Ints, Keys, column, expand, run_starts
from preshuffle.dataset.order import keyed, salt
from preshuffle.dataset.tables import LOOKUP_SCHEMA, PAGE_DOCUMENTS, Table
from preshuffle.storage.hashing import content_hashes

KEY_BITS = 40
_TEXT_COLUMNS = ("hash_high", "record_hash")


def _keys(kind: str, *columns: Any) -> Ints:
    """The last bit tells the two kinds of place apart."""
    hashes = keyed(salt(f"lookup:{kind}"), *columns) >> np.uint64(64 - KEY_BITS)
    return hashes.astype(np.int64) & ~1 | (kind == "document")


def _hashes(texts: pa.Array | pa.ChunkedArray) -> Keys:
    hashes: Keys = content_hashes(texts.cast(pa.binary()).to_pylist())[0]
    return hashes


def _line_keys(files: pa.ChunkedArray, lines: Ints) -> Ints:
    coded = files.combine_chunks().dictionary_encode()
    return _keys("line", _hashes(coded.dictionary)[coded.indices.to_numpy()], lines)


def distinct(keys: Ints, places: Ints) -> pa.Table:
    """Returns entries in order, each once."""
    order = np.argsort(keys)
    keys, width = keys[order], int(places.max(initial=0)) + 1
    # Sorting by two columns is slow. A key's rank, unlike the key, leaves room for the place.
    pairs = expand(np.diff(run_starts(keys)))[0] * width + places[order]
    pairs.sort()
    firsts = run_starts(pairs)[:-1]
    return pa.table([keys[firsts], pairs[firsts] % width], schema=LOOKUP_SCHEMA)


def document_entries(documents: pa.Table) -> pa.Table:
    pages = column(documents, "document") // PAGE_DOCUMENTS
    found = [(_line_keys(documents["file"], column(documents, "line")), pages)]
    for name in (name for name in (*_TEXT_COLUMNS, "id") if name in documents.column_names):
        values = documents[name].drop_null()
        keys = _keys("id", _hashes(values)) if name == "id" else _keys("text", values.to_numpy())
        found.append((keys, pages[documents[name].is_valid().to_numpy()]))
    return distinct(*map(np.concatenate, zip(*found, strict=True)))


def span_entries(spans: pa.Table) -> pa.Table:
    """A row's place is twice its uid, plus 1 in the validation split."""
    places = 2 * column(spans, "uid") + pc.equal(spans["split"], "validation").to_numpy()
    return distinct(_keys("document", column(spans, "document")), places)


def digest(entries: pa.Table) -> int:
    """Those of several tables add up, modulo 2^64, to that of all their entries."""
    return int(keyed(salt("lookup"), column(entries, "key"), column(entries, "place")).sum())


def find_pages(files: Iterable[Table], wanted: Mapping[str, Collection[Any]]) -> Ints:
    """Takes ids, hashes, or lines of one file. Returns the first document of each page to read."""
    if "id" in wanted:
        keys = _keys("id", _hashes(pa.array(list(wanted["id"]), pa.string())))
    elif "line" in wanted:
        (file,), lines = wanted["file"], np.array(list(wanted["line"]))
        keys = _line_keys(pa.chunked_array([[file] * len(lines)]), lines)
    else:
        hashes = [each for name in _TEXT_COLUMNS for each in wanted.get(name, ())]
        keys = _keys("text", np.array(hashes, np.uint64))
    return _places(files, keys) * PAGE_DOCUMENTS


def find_rows(files: Iterable[Table], documents: Collection[int]) -> dict[str, Ints]:
    """Returns, by split, the uids of the rows that may hold these documents."""
    places = _places(files, _keys("document", np.array(list(documents), np.int64)))
    return {"train": places[places % 2 == 0] // 2, "validation": places[places % 2 == 1] // 2}


def _places(files: Iterable[Table], keys: Ints) -> Ints:
    keys = np.unique(keys)
    groups = (group for file in files for group in file.groups_with(keys))
    found = [column(g, "place")[np.isin(column(g, "key"), keys)] for g in groups]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *found]))
