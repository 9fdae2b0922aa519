"""One run of any command: its scratch and staging folders, from their making to their removal."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from preshuffle import storage
from preshuffle.errors import DataError
from preshuffle.formats.hashing import checksum, unsealed
from preshuffle.formats.journal import Journal
from preshuffle.formats.metadata import HEX
from preshuffle.messages import inert
from preshuffle.running.output import (
    OWN_FOLDERS,
    RUNS_FOLDER,
    STORES_FOLDER,
    Output,
    commit,
    move_staged,
    remove_empty,
    resume,
    taken,
)

R = TypeVar("R", bound="Run")
Stage = Literal["read", "tokenize", "select", "plan", "cut", "assemble", "write", "search"]

# What one key of an exchange is sent, unless --part-size is larger. Flink makes one record of it.
GROUP_BYTES = 64 * 2**20
# With fewer elements that send, an exchange gains nothing by routing in two levels.
MANY_SENDERS = 128
_MOVES_IN_AN_ELEMENT = 16


class Progress(NamedTuple):
    """Work done in a stage since its last report, or work found for it. It is only shown."""

    stage: Stage
    done: int = 0
    found: int = 0


@dataclass(frozen=True, kw_only=True)
class Run:
    """What every step knows. It is small, whatever the input, and travels to every worker."""

    run_id: str
    output: Output
    work_dir: str | None
    # Holds a scratch folder for each run on the same output.
    runs: str
    # Whether all workers share a disk, so that tables can be parked in files.
    local: bool
    workers: int
    # Those of the command. Each kind of job says of what type.
    settings: Any = None
    # Whether the input is known to be too small for routing in two levels, which adds steps.
    small: bool = False

    @property
    def work(self) -> str:
        return self.work_dir or self.output.hidden

    @property
    def scratch(self) -> str:
        return storage.join(self.runs, self.run_id)

    @property
    def parking(self) -> str | None:
        """Where parcels are parked, unless the pipeline knows better."""
        return storage.join(self.scratch, "parcels") if self.local else None

    @property
    def staging(self) -> str:
        """Where the output's files wait until all of them are written."""
        return self.output.staging(self.run_id)

    @property
    def own_folders(self) -> list[str]:
        """All that runs write beside the output. Other files in these places may well be input."""
        hidden = [storage.join(self.output.hidden, name) for name in OWN_FOLDERS]
        work = [storage.join(self.work, name) for name in (STORES_FOLDER, RUNS_FOLDER)]
        return list(dict.fromkeys(hidden + work))

    def size_in_bytes(self, mebibytes: float | None) -> int:
        """Sizes a block or a part. A cluster takes large ones, for fewer files and parcels."""
        return int((mebibytes or (32 if self.local else 256)) * 2**20)

    @property
    def relay_bytes(self) -> int:
        part_bytes = self.size_in_bytes(getattr(self.settings, "part_size", None))
        return 0 if self.small else max(GROUP_BYTES, part_bytes)

    @property
    def publishes_at_once(self) -> bool:
        """Renaming is quick, but a store copies each file, and that is for all workers to do."""
        return self.local and storage.is_local(self.output.folder)

    def workers_for(self, asked: int | None, worth_starting: int) -> int:
        """A process takes 100 MB, so a small job here gets at most two, whatever is asked."""
        if asked is None:
            return min(self.workers, worth_starting)
        return min(asked, max(2, worth_starting)) if self.local else asked

    def extended(self, kind: type[R], **fields: Any) -> R:
        """Returns this run as one of a `kind` that knows more."""
        return kind(**vars(self) | fields)


def new_run(output: Output, work_dir: str | None = None, local: bool = True, cores: int = 1) -> Run:
    """Chooses a run's folders, and writes nothing."""
    run_id, work_dir = uuid.uuid4().hex, storage.absolute(work_dir) if work_dir else None
    runs = storage.join(work_dir or output.hidden, RUNS_FOLDER, checksum(os.fsencode(output.url)))
    if local and not storage.is_local(runs):
        # Tables are parked on this machine's disk even when the token store is in a bucket.
        runs = temporary_folder(run_id)
    return Run(
        run_id=run_id, output=output, work_dir=work_dir, runs=runs, local=local, workers=cores
    )


def temporary_folder(run_id: str) -> str:
    return os.path.join(tempfile.gettempdir(), f"preshuffle-{run_id}")


def begin(run: Run) -> None:
    """Checks that the run can write, and removes what earlier ones left. The lock is held."""
    for folder in {run.output.folder, run.work_dir or run.output.folder}:
        storage.check_writable(folder)
    if storage.is_local(run.output.folder):
        _remove_runs(run)
        remove_own(storage.join(run.output.hidden, "results"))
    if run.runs == temporary_folder(run.run_id):
        os.mkdir(run.runs, 0o700)


def conclude(run: Run, draw_up: Callable[[], Journal]) -> Iterator[Any]:
    """Begins to publish, unless an earlier attempt has.

    Yields the output's URL if the run `publishes_at_once`, and else paths for `move_files`.
    """
    paths = commit(run.output, run.run_id, draw_up)
    if run.publishes_at_once:
        yield from end_run(run, ())
    else:
        for first in range(0, len(paths), _MOVES_IN_AN_ELEMENT):
            yield paths[first : first + _MOVES_IN_AN_ELEMENT]


def move_files(run: Run, paths: list[str]) -> tuple[()]:
    move_staged(run.output, run.run_id, paths)
    return ()


def end_run(run: Run, moves: Iterable[Any]) -> Iterator[str]:
    """Moves what is left, the index last, and yields the output's URL."""
    list(moves)  # A runner need not wait for a side input that is never read.
    if resume(run.output) != run.run_id and not run.output.is_from(run.run_id):
        raise taken(run.output)
    clear_scratch(run)
    yield inert(run.output.url)


def clear_scratch(run: Run) -> None:
    """Removes what all runs left for this output, but not a token store that is to be kept."""
    _remove_runs(run)
    if run.work_dir != run.output.hidden:
        remove_own(storage.join(run.output.hidden, STORES_FOLDER))
    tidy(run)


def tidy(run: Run) -> None:
    """Removes what no later run can use of this one, however it ended."""
    storage.remove_tree(run.scratch)
    storage.remove_tree(temporary_folder(run.run_id))
    if not storage.exists(run.output.journal_url):
        storage.remove_tree(run.staging)
    if run.runs.startswith(run.work):
        remove_empty(run.runs, up_to=run.work)
    for folder in run.own_folders:
        if folder.startswith(run.output.hidden):
            remove_empty(folder, up_to=run.output.hidden)
    if run.output.locked != run.output.hidden:
        remove_empty(run.output.hidden, up_to=run.output.folder)


def _remove_runs(run: Run) -> None:
    hidden = run.output.hidden
    for folder in {run.runs, *(storage.join(hidden, name) for name in (RUNS_FOLDER, "staging"))}:
        remove_own(folder)
    stores = storage.join(run.work, STORES_FOLDER)
    if storage.is_local(stores):
        for name in storage.names(stores):
            storage.remove_abandoned(storage.join(stores, name))
    for folder in filter(storage.is_local, (run.output.folder, hidden)):
        storage.remove_abandoned(folder)


def remove_own(folder: str, keep: str = "") -> None:
    """Removes what runs have made in a folder, which is named by an id. All else is the user's."""
    for name in filter(HEX.match, storage.names(folder)):
        if (url := storage.join(folder, name)) != keep:
            (storage.remove if os.path.isfile(url) else storage.remove_tree)(url)


def read_checked(url: str, expected: str | None = None) -> memoryview:
    """Reads a scratch file that has the checksum `expected`, or else is `sealed`."""
    with contextlib.suppress(FileNotFoundError):
        stored = storage.read(url)
        if expected and checksum(stored) == expected:
            return memoryview(stored)
        if not expected and (data := unsealed(stored)) is not None:
            return data
    raise damaged_scratch(url)


def damaged_scratch(url: str) -> DataError:
    return DataError(f"the scratch file {url} was damaged or removed; run again to redo it")
