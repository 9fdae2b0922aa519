"""Takes an output folder for a new dataset, or finds that it holds the one asked for."""

import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple, Protocol

from preshuffle import storage
from preshuffle.building import rerun
from preshuffle.building.job import RUNS_FOLDER, STORES_FOLDER, staging_folder
from preshuffle.errors import UsageError
from preshuffle.formats.hashing import checksum
from preshuffle.formats.layout import SCRATCH_FOLDER
from preshuffle.formats.manifest import Manifest, find_manifest
from preshuffle.running import publish


class Destination(Protocol):
    """The settings that every command that writes a dataset has."""

    @property
    def output(self) -> str: ...

    @property
    def work_dir(self) -> str | None: ...

    @property
    def overwrite(self) -> bool: ...


class Claim(NamedTuple):
    """Where a run keeps its scratch folder, and the build_id of the dataset that it replaces."""

    runs: str
    replaces: str | None


def work_folder(settings: Destination) -> str:
    return storage.absolute(settings.work_dir or storage.join(settings.output, SCRATCH_FOLDER))


def scratch_folders(settings: Destination) -> list[str]:
    """Returns all that runs write in the work folder, whose other files may well be input."""
    return [storage.join(work_folder(settings), name) for name in (STORES_FOLDER, RUNS_FOLDER)]


def claim_output(
    settings: Destination, difference: Callable[[Manifest], str | None], *, local: bool
) -> Claim | Manifest:
    """Returns the finished dataset's manifest if `difference` finds nothing to say against it.

    The caller holds `rerun.lock_output`.
    """
    output, work = storage.absolute(settings.output), work_folder(settings)
    publish.resume(output)
    old = find_manifest(output)
    rerun.refuse_foreign_files(output, old)
    runs = storage.join(work, RUNS_FOLDER, checksum(os.fsencode(output)))
    if old is not None and not settings.overwrite:
        if reason := difference(old):
            raise UsageError(f"{settings.output} {reason}; pass --overwrite to replace it")
        if storage.is_local(output):
            publish.clear_scratch(output, runs)
        return old
    for folder in {output, work if settings.work_dir else output}:
        storage.check_writable(folder)
    if storage.is_local(output):
        # With the lock held, these can only be left from an interrupted run.
        storage.remove_tree(runs)
        storage.remove_tree(os.path.dirname(staging_folder(output, "any")))
    if local and not storage.is_local(work):
        # Tables are parked on this machine's disk even when the token store is in a bucket.
        runs = tempfile.mkdtemp(prefix="preshuffle-")
    return Claim(runs, old.build_id if old else None)
