"""Finds which chunk holds which rows: from the manifest, or else from the chunks themselves.

A row's *place* is `batch_idx * batch_size` plus its number within the batch. That is its uid,
except in a bare folder whose uids start from another number, or after a change of batch size.
"""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from preshuffle import storage
from preshuffle.arrays import column
from preshuffle.errors import DataError
from preshuffle.formats.layout import FOLDERS, MANIFEST, SCRATCH_FOLDER, Layout, Split
from preshuffle.formats.manifest import Manifest
from preshuffle.loading.chunks import NUMBERS, OpenChunk
from preshuffle.loading.fetching import ChunkFile, Fetcher
from preshuffle.messages import listed

_FOOTERS_AT_ONCE = 16


class ListedChunk(msgspec.Struct, frozen=True):
    file: ChunkFile
    places: range
    footer_checksum: str | None = None


class Catalog(msgspec.Struct, frozen=True):
    """The chunks of one split, in order."""

    chunks: list[ListedChunk]
    batch_size: int
    uid_shift: int = 0
    row_lengths: range = range(2**31)

    @property
    def places(self) -> range:
        if not self.chunks:
            return range(0)
        return range(self.chunks[0].places.start, self.chunks[-1].places.stop)


def from_manifest(url: str, layout: Layout, manifest: Manifest) -> Catalog:
    files = {file.path: file for file in manifest.files}
    shift = layout.first_uid - layout.first_batch * layout.batch_size
    chunks = []
    for chunk in layout.chunks():
        stored = files[chunk.path]
        file = ChunkFile(storage.join(url, chunk.path), stored.size, stored.checksum)
        places = range(chunk.uids.start - shift, chunk.uids.stop - shift)
        chunks.append(ListedChunk(file, places, stored.footer_checksum))
    return Catalog(chunks, layout.batch_size, shift, layout.row_lengths)


def from_bare_folder(url: str, split: Split, fetcher: Fetcher) -> Catalog:
    """Reads each chunk's footer and first uid. The batch size is that of the first batch."""

    def find_uids(file: ChunkFile) -> ListedChunk:
        chunk = OpenChunk(fetcher, file, None)
        first = chunk.read(chunk.group_of(0), ["uid"])["uid"][0].as_py() if chunk.rows else 0
        return ListedChunk(file, range(first, first + chunk.rows))

    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as threads:
        found = [c for c in threads.map(find_uids, _list_files(url, split, fetcher)) if c.places]
    if not found:
        raise DataError(f"the chunks in {storage.shown(url)} hold no rows; check the path")
    found.sort(key=lambda chunk: chunk.places.start)
    for before, after in itertools.pairwise(found):
        if after.places.start < before.places.stop:
            names = " and ".join(storage.shown(each.file.url) for each in (before, after))
            raise DataError(f"{names} both hold uid {after.places.start}; remove one of them")
    first_batch, batch_size = _first_batch(found, fetcher)
    shift = found[0].places.start - first_batch * batch_size
    chunks = [
        ListedChunk(c.file, range(c.places.start - shift, c.places.stop - shift)) for c in found
    ]
    return Catalog(chunks, batch_size, shift)


def _list_files(url: str, split: Split, fetcher: Fetcher) -> list[ChunkFile]:
    entries = fetcher.attempt(url, lambda: storage.entries(url))
    scratch = storage.join(url, SCRATCH_FOLDER)
    if any(name.startswith(f"{SCRATCH_FOLDER}/") for name in entries) or (
        storage.is_local(url) and storage.exists(scratch)
    ):
        raise DataError(
            f"{storage.shown(url)} has no {MANIFEST}: its build did not finish; "
            "run the same build again to resume it"
        )
    for folder in (f"{FOLDERS[split]}/", ""):
        pattern = re.compile(rf"{folder}{split}-[^/]*\.parquet")
        if names := list(filter(pattern.fullmatch, entries)):
            return [ChunkFile(storage.join(url, name), *entries[name]) for name in names]
    if within := [name.partition("/")[0] for name in entries if name.partition("/")[2] == MANIFEST]:
        lacks = f"holds the datasets {listed(within)}; name one, such as the last stage of a run"
    elif storage.is_web(url):
        lacks = f"has no {MANIFEST}, and a web server cannot be listed; check the URL"
    else:
        lacks = f"holds neither {MANIFEST} nor {split}-*.parquet; check the path"
    raise DataError(f"{storage.shown(url)} {lacks}")


def _first_batch(chunks: list[ListedChunk], fetcher: Fetcher) -> tuple[int, int]:
    """Returns the number and the size of the first batch, however many row groups it spans."""
    first, size = None, 0
    for each in chunks:
        chunk = OpenChunk(fetcher, each.file, None)
        for group in np.flatnonzero(np.diff(chunk.starts)).tolist():
            numbers = column(chunk.read(group, NUMBERS), "batch_idx")
            first = int(numbers[0]) if first is None else first
            size += int((numbers == first).sum())
            if numbers[-1] != first:
                return first, size
    return first or 0, size
