"""Keeps lists, plans and reports out of the runner's memory, however large the corpus makes them.

A runner holds a side input whole on every machine. So a large value is put in a scratch file, and
only a reference to it travels.
"""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import xxhash

from preshuffle import storage
from preshuffle.running.run import Run, damaged_scratch

LARGEST_VALUE_BYTES = 64 * 2**10
BUNDLES = 64


@dataclass(frozen=True)
class Reference:
    url: str
    digest: str


def kept_small(run: Run, value: Any) -> Any:
    """Returns a small value as it is, and a reference to a large one."""
    if len(data := pickle.dumps(value)) <= LARGEST_VALUE_BYTES:
        return value
    return _store(run, data)


def stored(run: Run, value: Any) -> Reference:
    return _store(run, pickle.dumps(value))


def _store(run: Run, data: bytes) -> Reference:
    digest = hashlib.sha256(data).hexdigest()
    storage.write(url := storage.join(run.scratch, "values", digest), data)
    return Reference(url, digest)


def resolved(value: Any) -> Any:
    return _load(value) if isinstance(value, Reference) else value


@functools.lru_cache(maxsize=3)
def _load(reference: Reference) -> Any:
    with contextlib.suppress(FileNotFoundError):
        data = storage.read(reference.url)
        # The digest came through the runner, so only what this run pickled is ever unpickled.
        if hashlib.sha256(data).hexdigest() == reference.digest:
            return pickle.loads(data)
    raise damaged_scratch(reference.url)


def address_report(report: Any, run: Run) -> tuple[int, bytes]:
    """Gives a report to one of a fixed number of bundles."""
    data = pickle.dumps(kept_small(run, report))
    return xxhash.xxh3_64_intdigest(data) % BUNDLES, data


def bundle_reports(group: tuple[int, Iterable[bytes]], run: Run) -> Any:
    return kept_small(run, list(group[1]))


@dataclass(frozen=True)
class Unbundled:
    """The reports of all bundles, loaded one at a time."""

    bundles: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return (resolved(pickle.loads(data)) for each in self.bundles for data in resolved(each))
