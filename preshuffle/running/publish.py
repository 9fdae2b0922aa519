"""Moves a staged dataset into place, so that a folder never mixes two builds.

A journal is written first, and says all that is to be done. Whoever finds one, be it a retry or
the next build after a crash, can complete it.
"""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import msgspec

from preshuffle import storage
from preshuffle.building.job import RUNS_FOLDER, DatasetRun, staging_folder
from preshuffle.errors import DataError
from preshuffle.formats.card import write_card
from preshuffle.formats.layout import MANIFEST, SCRATCH_FOLDER
from preshuffle.formats.manifest import Manifest, OutputFile, encode_manifest, find_manifest

_MOVES_AT_ONCE = 16


class _Journal(msgspec.Struct, frozen=True):
    manifest: Manifest
    obsolete: list[str]
    # If there are any, the dataset stays in place and only gains these files.
    added: tuple[str, ...] = ()


def _journal_url(output: str) -> str:
    return storage.join(output, SCRATCH_FOLDER, "journal.json")


def publish(job: DatasetRun, manifest: Manifest) -> None:
    old = find_manifest(job.output)
    taken = DataError(
        f"another build has written to {job.output} meanwhile; choose another --output"
    )
    if (old.build_id if old else None) != job.replaces:
        raise taken
    obsolete = {file.path for file in old.files} if old else set()
    journal = _Journal(manifest, sorted(obsolete - {file.path for file in manifest.files}))
    with contextlib.suppress(FileExistsError):
        storage.create(_journal_url(job.output), msgspec.json.encode(journal))
    if not resume(job.output, job.run_id):
        raise taken


def extend(output: str, old: Manifest, files: list[OutputFile]) -> Manifest:
    """Adds files from the staging folder of `old` to that dataset, which is valid throughout."""
    by_path = {file.path: file for file in [*old.files, *files]}
    manifest = msgspec.structs.replace(old, files=[by_path[path] for path in sorted(by_path)])
    journal = _Journal(manifest, [], tuple(file.path for file in files))
    with contextlib.suppress(FileExistsError):
        storage.create(_journal_url(output), msgspec.json.encode(journal))
    if not resume(output, old.build_id):
        raise DataError(f"a build has replaced {storage.shown(output)} meanwhile; run this again")
    return manifest


def resume(output: str, build_id: str | None = None) -> bool:
    """Completes any journal. Says whether the dataset in `output` is now that of `build_id`."""
    try:
        journal = msgspec.json.decode(storage.read(_journal_url(output)), type=_Journal)
    except (FileNotFoundError, NotADirectoryError):
        pass
    else:
        _complete(output, journal)
    manifest = find_manifest(output)
    return manifest is not None and manifest.build_id == build_id


def _complete(output: str, journal: _Journal) -> None:
    manifest = journal.manifest
    staging = staging_folder(output, manifest.build_id)
    current = find_manifest(output)
    in_place = current is not None and current.build_id == manifest.build_id
    if journal.added:
        if not in_place:
            storage.remove(_journal_url(output))
            return
        for path in journal.added:
            _move(staging, output, path)
        storage.write(storage.join(output, MANIFEST), encode_manifest(manifest))
    elif not in_place:
        storage.remove(storage.join(output, MANIFEST))
        for path in journal.obsolete:
            storage.remove(storage.join(output, path))
            _remove_if_empty(os.path.dirname(storage.join(output, path)))
        with ThreadPoolExecutor(_MOVES_AT_ONCE) as threads:
            list(threads.map(lambda file: _move(staging, output, file.path), manifest.files))
        storage.write(storage.join(output, MANIFEST), encode_manifest(manifest))
    write_card(output, manifest)
    storage.remove(_journal_url(output))


def _move(staging: str, output: str, path: str) -> None:
    try:
        storage.move(storage.join(staging, path), storage.join(output, path))
    except FileNotFoundError:
        # An earlier attempt has moved it.
        if not storage.exists(storage.join(output, path)):
            raise


def clear_scratch(output: str, runs: str) -> None:
    """Removes what all runs left for this output, but not a token store in a work folder."""
    storage.remove_tree(runs)
    if os.path.basename(os.path.dirname(runs)) == RUNS_FOLDER:
        _remove_if_empty(os.path.dirname(runs))
    storage.remove_tree(storage.join(output, SCRATCH_FOLDER))


def abandon(job: DatasetRun) -> None:
    """Removes what a local run leaves that no later run can use, should it have failed."""
    storage.remove_tree(job.runs)
    if not storage.exists(_journal_url(job.output)):
        storage.remove_tree(job.staging)
    hidden = storage.join(job.output, SCRATCH_FOLDER)
    if storage.is_local(hidden):
        for folder, _, _ in os.walk(hidden, topdown=False):
            _remove_if_empty(folder)


def _remove_if_empty(folder: str) -> None:
    if storage.is_local(folder):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
