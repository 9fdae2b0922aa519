"""`preshuffle.Dataset`: any batch or row of a dataset, by its number."""

import copy
import itertools
import operator
import os
from collections.abc import Iterator

import numpy as np

from preshuffle import storage
from preshuffle.arrays import Ints, Tokens, offsets
from preshuffle.errors import DataError, UsageError
from preshuffle.formats.layout import SPLITS, Split
from preshuffle.formats.manifest import Manifest, find_manifest
from preshuffle.formats.stages import Places, Stage, Stretch, as_places, find_stages, stretches
from preshuffle.loading import catalog
from preshuffle.loading.cache import Cache
from preshuffle.loading.fetching import Fetcher
from preshuffle.loading.reader import RowReader
from preshuffle.loading.rows import Rows
from preshuffle.loading.segments import Segment, Segments
from preshuffle.loading.settings import at_least

_USUAL = Fetcher(cache=None, retries=2, timeout=120.0)


class Dataset:
    """One split of a dataset, or a bare folder: chunks that have no manifest.

    Reading a batch fetches that batch alone and checks its checksum. The arrays returned are the
    caller's to change. A Dataset can be pickled, and shared by threads. It is also a sequence of
    rows: `dataset[uid]` is `dataset.row(uid)`. A stage is the whole run up to its end, from step 0.

    Args:
        path_or_url: The dataset's folder.
        split: "train" or "validation".
        parent: Where an earlier stage is now, if it has moved. It may be a list of several.
        cache_dir: A local folder that keeps what is fetched. Processes may share it.
        cache_limit: The most bytes to keep there.
        retries: How often to repeat a request that failed, timed out or brought damaged bytes.
        timeout: Seconds that a request to a remote dataset may take.

    Attributes:
        manifest: None for a bare folder.
        stages: The run's stages, each with its `name`, `batches`, `uids` and `manifest`.
        batch_size: That of the last stage.
        source_uids: The rows of each source, in a validation split that is built by source.
        first_batch: 0, unless a bare folder starts later.
        pad_id: The tokenizer's padding id, or else its EOS, or else 0.
    """

    def __init__(
        self,
        path_or_url: str | os.PathLike[str],
        split: Split = "train",
        *,
        parent: Places = (),
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int = 10 * 10**9,
        retries: int = _USUAL.retries,
        timeout: float = _USUAL.timeout,
    ) -> None:
        if split not in SPLITS:
            raise UsageError(f"split is {split!r}; choose {' or '.join(map(repr, SPLITS))}")
        at_least(0, cache_limit=cache_limit, retries=retries)
        if not timeout > 0:
            raise UsageError(f"timeout is {timeout!r}; give a number of seconds above 0")
        if cache_dir is not None and not storage.is_local(os.fspath(cache_dir)):
            raise UsageError(f"cache_dir is {storage.shown(str(cache_dir))}; give a local folder")
        cache = None if cache_dir is None else Cache(os.fspath(cache_dir), cache_limit)
        fetcher = Fetcher(cache=cache, retries=retries, timeout=timeout)
        url = storage.absolute(os.fspath(path_or_url))

        def read_manifest(root: str) -> Manifest | None:
            return fetcher.attempt(root, lambda: find_manifest(root))

        self.manifest: Manifest | None = read_manifest(url)
        self.stages: list[Stage] = []
        if self.manifest:
            self.stages = find_stages(url, self.manifest, as_places(parent), read_manifest)
        self._url, self._name, self._fetcher = url, storage.shown(url), fetcher
        self._open(split)

    def _open(self, split: Split) -> None:
        self._stretches = stretches(self.stages, split)
        if self.manifest and not self._stretches:
            raise DataError(
                f"{self._name} has no {split} split; build it with --validation-fraction"
            )
        segments = [
            Segment(
                stretch_reader(s, self._fetcher), s.uids, s.layout.row_length, s.layout.short_rows
            )
            for s in self._stretches
        ]
        if not segments:
            bare = catalog.from_bare_folder(self._url, split, self._fetcher)
            reader = RowReader(self._name, bare, self._fetcher)
            segments = [Segment(reader, range(len(bare.places)), None, True)]
        self._segments, found = Segments(segments), segments[0].reader.catalog
        self._first_uid = found.places.start + found.uid_shift
        self.split: Split = split
        self.batch_size: int = segments[-1].batch_size
        self.num_rows: int = self._segments.num_rows
        self.num_batches: int = len(self._segments.batches)
        self.first_batch: int = self._segments.batches.start
        summaries = [each.stage.manifest.splits[split] for each in self._stretches]
        self.source_uids: dict[str, range] = {
            name: range(*bounds) for each in summaries for name, bounds in each.source_uids.items()
        }
        tokenizer = self.manifest.tokenizer if self.manifest else None
        ids = (tokenizer.pad_id, tokenizer.eos_id) if tokenizer else ()
        self.pad_id: int = next((each for each in ids if each is not None), 0)

    def __repr__(self) -> str:
        sizes = " or ".join(dict.fromkeys(f"{s.batch_size:,}" for s in self._segments.all))
        return f"<Dataset {self._name}, {self.split}: {self.num_batches:,} batches of {sizes} rows>"

    def __len__(self) -> int:
        return self.num_rows

    def __getitem__(self, uid: int) -> Tokens:
        return self.row(uid)

    def __iter__(self) -> Iterator[Tokens]:
        return itertools.chain.from_iterable(map(self.rows, self._segments.batches))

    def batch(self, i: int) -> Tokens:
        """Returns batch `i`, a line per row, in the stored integer type.

        Short rows are padded on the right with `pad_id`, to their stage's row length or, in a
        bare folder, to the batch's longest row. `lengths` tells padding from tokens.
        """
        rows = self._batch(i)
        width = self._segments.at_batch(i).row_length or int(rows.lengths.max())
        return rows.padded(width, self.pad_id, rows.tokens.dtype)

    def lengths(self, i: int) -> Ints:
        """Returns the number of tokens in each row of batch `i`."""
        return self._batch(i).lengths.copy()

    def rows(self, i: int) -> list[Tokens]:
        """Returns the rows of batch `i`, unpadded."""
        rows = self._batch(i)
        return np.split(rows.tokens.copy(), offsets(rows.lengths)[1:-1])

    def row(self, uid: int) -> Tokens:
        """Returns one row, unpadded."""
        uids = range(self._first_uid, self._first_uid + self.num_rows)
        row = index_in(uids, uid, "uid", self._name) - uids.start
        return self._segments.read(row, row + 1).tokens.copy()

    def batches(self, *, start: int | None = None) -> Iterator[Tokens]:
        """Yields the batches from `start` on: those that checkpoint `start` has yet to see."""
        stop = self.first_batch + self.num_batches
        start = self.first_batch if start is None else start
        start = index_in(range(self.first_batch, stop + 1), start, "step", self._name)
        return map(self.batch, range(start, stop))

    def seen_by(self, step: int) -> range:
        """Returns the uids that checkpoint `step` has seen: those of the batches below `step`."""
        step = index_in(range(self._segments.batches.stop + 1), step, "step", self._name)
        shift = self._segments.all[0].reader.catalog.uid_shift
        if step < self.first_batch:
            return range(shift, shift + step * self.batch_size)
        return range(shift, self._first_uid + self._segments.rows_before(step))

    def _batch(self, i: int) -> Rows:
        i = index_in(self._segments.batches, i, "batch", self._name)
        return self._segments.at_batch(i).reader.batch(i)


def stretch_reader(stretch: Stretch, fetcher: Fetcher = _USUAL) -> RowReader:
    stage = stretch.stage
    found = catalog.from_manifest(stage.root, stretch.layout, stage.manifest)
    return RowReader(storage.shown(stage.root), found, fetcher)


def other_split(dataset: Dataset, split: Split) -> Dataset:
    """Opens another split of the same dataset, with the same cache and time limits."""
    other = copy.copy(dataset)
    other._open(split)
    return other


def index_in(held: range, number: int, what: str, place: str) -> int:
    number = operator.index(number)
    if number not in held:
        remedy = f"choose one from {held[0]:,} to {held[-1]:,}" if held else "it is empty"
        raise IndexError(f"{place} has no {what} {number:,}; {remedy}")
    return number
