"""The one way in which every command locks its output, stages files and publishes them.

Files are written in a hidden folder. A journal then lists all that is to be moved and removed, and
whoever finds one, be it a retry or the next run after a crash, completes it. An index, such as
manifest.json or an .idx, goes away first and comes back last, so it never lies beside files that it
does not describe.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec

from preshuffle import storage
from preshuffle.errors import DataError, UsageError

_MOVES_AT_ONCE = 16


class Journal(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Paths within the output's folder. `obsolete` are removed, then the others moved in.

    There is at least one index, and the last one shows that all is in place.
    """

    run_id: str
    obsolete: list[str]
    files: list[str]
    indexes: list[str]


@dataclass(frozen=True, kw_only=True)
class Output:
    """What the user calls `url`: the files in `folder` whose paths match the pattern `paths`."""

    url: str
    folder: str
    hidden_name: str
    paths: str

    @classmethod
    def named(cls, url: str, endings: str) -> "Output":
        """Returns the output whose files are named `url` and one of the pattern `endings`."""
        folder, _, name = url.rpartition("/")
        paths = f"{re.escape(name)}(?:{endings})"
        return cls(url=url, folder=folder or "/", hidden_name=f".{name}.preshuffle", paths=paths)

    @property
    def hidden(self) -> str:
        return storage.join(self.folder, self.hidden_name)

    @property
    def locked(self) -> str:
        return self.hidden

    @property
    def journal_url(self) -> str:
        return storage.join(self.hidden, "journal.json")

    def staging(self, run_id: str) -> str:
        return storage.join(self.hidden, "staging", run_id)

    def path_of(self, url: str) -> str:
        return url.removeprefix(storage.join(self.folder, ""))

    def result_path(self, run_id: str) -> str:
        """Names the file in which a run that writes no manifest tells its launcher what it did."""
        return f"{self.hidden_name}/results/{run_id}"

    def is_from(self, run_id: str) -> bool:
        return storage.exists(storage.join(self.folder, self.result_path(run_id)))

    def decode_journal(self, data: bytes) -> Journal:
        return msgspec.json.decode(data, type=Journal)

    def after_moving(self, staging: str) -> None:
        """Does whatever else belongs to publishing. It may be called again."""


@contextlib.contextmanager
def lock(output: Output) -> Iterator[None]:
    """Keeps other runs from a local output, and completes what an earlier one was publishing.

    The lock goes with the process that holds it. Folders made for it are removed if left empty.
    """
    with contextlib.ExitStack() as stack:
        if storage.is_local(folder := output.locked):
            if os.path.isfile(folder):
                raise UsageError(f"--output {folder} is a file; name a folder")
            existing = storage.nearest_existing(folder)
            if existing != folder:
                storage.check_writable(folder)
                os.makedirs(folder, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DataError(
                    f"another build is writing to {output.url}; wait for it to end"
                ) from None
            except OSError:
                pass  # Some network file systems cannot lock a folder. Publishing checks again.
            stack.callback(remove_empty, folder, up_to=min(existing, output.folder, key=len))
        resume(output)
        yield


def refuse_existing(urls: Iterable[str], overwrite: bool) -> None:
    for url in urls:
        if storage.is_local(url) and os.path.isdir(url):
            raise UsageError(f"{url} is a folder; move it away or choose another output")
        if not overwrite and storage.exists(url):
            raise UsageError(f"{storage.shown(url)} exists; pass --overwrite to replace it")


def publish(output: Output, journal: Journal) -> None:
    """Moves a run's staged files into place. Of two runs that race for an output, one fails."""
    with contextlib.suppress(FileExistsError):
        storage.create(output.journal_url, msgspec.json.encode(journal))
    if resume(output) != journal.run_id and not output.is_from(journal.run_id):
        raise taken(output)


def taken(output: Output) -> DataError:
    place = storage.shown(output.url)
    return DataError(f"another build has written to {place} meanwhile; choose another --output")


def resume(output: Output) -> str | None:
    """Completes the journal, if there is one, and returns the id of its run."""
    try:
        journal = output.decode_journal(storage.read(output.journal_url))
    except (FileNotFoundError, NotADirectoryError):
        return None
    staging = output.staging(journal.run_id)
    staged = storage.sizes(staging)

    def move(path: str) -> None:
        try:
            storage.move(storage.join(staging, path), storage.join(output.folder, path))
        except FileNotFoundError:
            # An earlier attempt has moved it.
            if not storage.exists(storage.join(output.folder, path)):
                raise

    def remove(path: str) -> None:
        storage.remove(url := storage.join(output.folder, path))
        remove_empty(os.path.dirname(url), up_to=output.folder)

    if journal.indexes[-1] in staged:
        indexes, obsolete = set(journal.indexes), set(journal.obsolete)
        _at_once(remove, (obsolete & indexes).intersection(staged))
        _at_once(remove, obsolete - indexes)
        for paths in journal.files, journal.indexes[:-1], journal.indexes[-1:]:
            _at_once(move, paths)
    output.after_moving(staging)
    storage.remove(output.journal_url)
    return journal.run_id


def _at_once(action: Callable[[str], None], paths: Iterable[str]) -> None:
    with ThreadPoolExecutor(_MOVES_AT_ONCE) as threads:
        list(threads.map(action, paths))


def remove_empty(folder: str, up_to: str) -> None:
    """Removes a local folder and those above it, below `up_to`, as long as they are empty."""
    with contextlib.suppress(OSError):
        while storage.is_local(folder) and len(folder) > len(up_to):
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(folder)
            folder = os.path.dirname(folder)
