"""`preshuffle.Dataset`: any batch or row of a dataset, by its number."""

import copy
import itertools
import operator
import os
from collections.abc import Iterator

import numpy as np

from preshuffle import storage
from preshuffle.arrays import Ints, Tokens, offsets
from preshuffle.errors import UsageError
from preshuffle.formats.layout import SPLITS, Split
from preshuffle.formats.manifest import Manifest, find_manifest
from preshuffle.loading import catalog
from preshuffle.loading.cache import Cache
from preshuffle.loading.fetching import Fetcher
from preshuffle.loading.reader import RowReader
from preshuffle.loading.rows import Rows
from preshuffle.loading.settings import at_least


class Dataset:
    """One split of a dataset, or a bare folder: chunks that have no manifest.

    Reading a batch fetches that batch alone and checks its checksum. The arrays returned are the
    caller's to change. A Dataset can be pickled, and shared by threads. It is also a sequence of
    rows: `dataset[uid]` is `dataset.row(uid)`.

    Args:
        path_or_url: The dataset's folder.
        split: "train" or "validation".
        cache_dir: A local folder that keeps what is fetched. Processes may share it.
        cache_limit: The most bytes to keep there.
        retries: How often to repeat a request that failed, timed out or brought damaged bytes.
        timeout: Seconds that a request to a remote dataset may take.

    Attributes:
        manifest: None for a bare folder.
        first_batch: 0, unless a bare folder starts later.
        pad_id: The tokenizer's padding id, or else its EOS, or else 0.
    """

    def __init__(
        self,
        path_or_url: str | os.PathLike[str],
        split: Split = "train",
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int = 10 * 10**9,
        retries: int = 2,
        timeout: float = 120.0,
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
        self.manifest: Manifest | None = fetcher.attempt(url, lambda: find_manifest(url))
        self._url, self._fetcher = url, fetcher
        self._open(split)

    def _open(self, split: Split) -> None:
        url, fetcher = self._url, self._fetcher
        if self.manifest is None:
            found = catalog.from_bare_folder(url, split, fetcher)
        else:
            found = catalog.from_manifest(url, split, self.manifest)
        self._reader = RowReader(storage.shown(url), found, fetcher)
        self.split: Split = split
        self.batch_size: int = found.batch_size
        self.num_rows: int = len(found.places)
        self.num_batches: int = -(-self.num_rows // self.batch_size)
        self.first_batch: int = found.places.start // self.batch_size
        tokenizer = self.manifest.tokenizer if self.manifest else None
        ids = (tokenizer.pad_id, tokenizer.eos_id) if tokenizer else ()
        self.pad_id: int = next((each for each in ids if each is not None), 0)

    def __repr__(self) -> str:
        shape = f"{self.num_batches:,} batches of {self.batch_size:,} rows"
        return f"<Dataset {self._reader.name}, {self.split}: {shape}>"

    def __len__(self) -> int:
        return self.num_rows

    def __getitem__(self, uid: int) -> Tokens:
        return self.row(uid)

    def __iter__(self) -> Iterator[Tokens]:
        held = range(self.first_batch, self.first_batch + self.num_batches)
        return itertools.chain.from_iterable(map(self.rows, held))

    def batch(self, i: int) -> Tokens:
        """Returns batch `i`, a line per row, in the stored integer type.

        Short rows are padded on the right with `pad_id`, to the dataset's row length or, in a
        bare folder, to the batch's longest row. `lengths` tells padding from tokens.
        """
        rows = self._batch(i)
        if self.manifest is None:
            width = int(rows.lengths.max())
        else:
            width = self.manifest.splits[self.split].layout.row_length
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
        places, shift = self._reader.catalog.places, self._reader.catalog.uid_shift
        uids = range(places.start + shift, places.stop + shift)
        place = index_in(uids, uid, "uid", self._reader.name) - shift
        return self._reader.read(place, place + 1).tokens.copy()

    def batches(self, *, start: int | None = None) -> Iterator[Tokens]:
        """Yields the batches from `start` on: those that checkpoint `start` has yet to see."""
        stop = self.first_batch + self.num_batches
        start = self.first_batch if start is None else start
        start = index_in(range(self.first_batch, stop + 1), start, "step", self._reader.name)
        return map(self.batch, range(start, stop))

    def seen_by(self, step: int) -> range:
        """Returns the uids that checkpoint `step` has seen: those of the batches below `step`."""
        found = self._reader.catalog
        steps = range(self.first_batch + self.num_batches + 1)
        step = index_in(steps, step, "step", self._reader.name)
        rows = min(step * self.batch_size, found.places.stop)
        return range(found.uid_shift, found.uid_shift + rows)

    def _batch(self, i: int) -> Rows:
        held = range(self.first_batch, self.first_batch + self.num_batches)
        return self._reader.batch(index_in(held, i, "batch", self._reader.name))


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
