"""Puts loose files, which no manifest lists, in place: whole, and only where that is allowed.

They are written in a hidden folder beside the output, which also holds the run's scratch files.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from preshuffle import storage
from preshuffle.building.rerun import lock_output
from preshuffle.errors import DataError, UsageError
from preshuffle.formats.layout import SCRATCH_FOLDER
from preshuffle.running import publish
from preshuffle.running.run import Run


class Tally(msgspec.Struct, kw_only=True):
    """What was read and written. Records read + split off = documents + all dropped."""

    records_read: int = 0
    split_off: int = 0
    repaired: int = 0
    dropped: dict[str, int] = {}
    documents: int = 0
    sequences: int = 0
    tokens: int = 0
    size: int = 0
    # The outputs that hold no document.
    empty: list[str] = []


def add_up(tallies: Iterable[Tally]) -> Tally:
    total, dropped = Tally(), Counter[str]()
    for tally in tallies:
        dropped.update(tally.dropped)
        for name in set(Tally.__struct_fields__) - {"dropped"}:
            setattr(total, name, getattr(total, name) + getattr(tally, name))
    total.dropped = {reason: count for reason, count in sorted(dropped.items()) if count}
    total.empty.sort()
    return total


def require_documents(tally: Tally) -> None:
    if not tally.documents:
        reasons = ", ".join(f"{count:,} as {reason}" for reason, count in tally.dropped.items())
        if reasons:
            raise DataError(f"every record was dropped ({reasons}); check the input and filters")
        raise DataError("the input holds no documents; check --input")


def hidden_folder(output: str) -> str:
    folder, _, name = storage.absolute(output).rpartition("/")
    return f"{folder}/.{name}{SCRATCH_FOLDER}"


def staged_url(hidden: str, run: Run, name: str) -> str:
    return storage.join(hidden, SCRATCH_FOLDER, "staging", run.run_id, name)


@contextlib.contextmanager
def claim(hidden: str) -> Iterator[None]:
    """Keeps other runs from the same output, and clears what an interrupted one had staged."""
    storage.check_writable(hidden)
    try:
        with lock_output(hidden):
            if storage.is_local(hidden):
                storage.remove_tree(storage.join(hidden, SCRATCH_FOLDER, "staging"))
            yield
    finally:
        if storage.is_local(hidden):
            with contextlib.suppress(OSError):
                os.rmdir(hidden)


def refuse_existing(urls: Iterable[str], overwrite: bool) -> None:
    for url in urls:
        if storage.is_local(url) and os.path.isdir(url):
            raise UsageError(f"{url} is a folder; move it away or choose another output")
        if not overwrite and storage.exists(url):
            raise UsageError(f"{storage.shown(url)} exists; pass --overwrite to replace it")


def hand_over(
    hidden: str, run: Run, moves: Sequence[tuple[str, str]], overwrite: bool, tally: Tally
) -> None:
    """Moves staged files to their URLs in order, and leaves only the tally for `take_tally`.

    Old indexes go first, so that none ever lies beside a .bin that it does not describe.
    """
    if tally.records_read + tally.split_off != tally.documents + sum(tally.dropped.values()):
        raise DataError(f"the accounts do not balance ({tally}); nothing was written")
    if not storage.exists(_tally_url(hidden, run)):
        # An earlier attempt may have moved some.
        waiting = [(staged, url) for staged, url in moves if storage.exists(staged)]
        for _, url in set(moves).difference(waiting):
            if not storage.exists(url):
                raise DataError(f"{url} was removed before it was in place; run again to redo it")
        refuse_existing((url for _, url in waiting), overwrite)
        for _, url in waiting:
            if url.endswith(".idx"):
                storage.remove(url)
        for staged, url in waiting:
            storage.move(staged, url)
        storage.write(_tally_url(hidden, run), msgspec.json.encode(tally))
    publish.clear_scratch(hidden, run.runs)


def take_tally(hidden: str, run: Run) -> Tally:
    """Returns the tally of a finished run, and removes the last of its scratch files."""
    tally = msgspec.json.decode(storage.read(_tally_url(hidden, run)), type=Tally)
    storage.remove(_tally_url(hidden, run))
    return tally


def _tally_url(hidden: str, run: Run) -> str:
    return storage.join(hidden, f"{run.run_id}.json")
