"""A dataset as an output: what its folder may hold, and how its files are staged and replaced."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import pyarrow as pa

from preshuffle import storage
from preshuffle.errors import UsageError
from preshuffle.formats.card import CARD, new_card
from preshuffle.formats.hashing import ChecksumWriter
from preshuffle.formats.journal import Journal
from preshuffle.formats.layout import (
    INDEX_MAPS_FOLDER,
    MANIFEST,
    OWN_PATH,
    PUBLISHED_PATHS,
    SCRATCH_FOLDER,
)
from preshuffle.formats.manifest import Manifest, OutputFile, encode_manifest, find_manifest
from preshuffle.formats.provenance import table_writer
from preshuffle.running.output import Output, refuse_link, taken
from preshuffle.running.run import Run


class DatasetOutput(Output):
    @classmethod
    def at(cls, given: str) -> "DatasetOutput":
        if not given:
            raise UsageError("--output is required: say where to write")
        url = storage.absolute(given)
        return cls(url=url, folder=url, hidden_name=SCRATCH_FOLDER, paths=PUBLISHED_PATHS)

    @property
    def locked(self) -> str:
        return self.folder

    def is_from(self, run_id: str) -> bool:
        manifest = find_manifest(self.folder)
        return manifest is not None and manifest.build_id == run_id

    def before_moving(self, journal: Journal) -> None:
        paths = (*journal.obsolete, *journal.files)
        refuse_unusable(self.folder, {os.path.dirname(path) for path in paths})
        staging = self.staging(journal.run_id)
        if journal.manifest and (journal.obsolete or self.is_from(journal.run_id)):
            _stage_manifest(staging, journal.manifest)
        # A damaged one must not take the place of a whole one.
        find_manifest(staging)

    def after_moving(self, staging: str) -> None:
        if (manifest := find_manifest(self.folder)) and (card := new_card(self.folder, manifest)):
            storage.write(storage.join(staging, CARD), card)
            storage.move(storage.join(staging, CARD), storage.join(self.folder, CARD))


@contextlib.contextmanager
def stage(run: Run, path: str) -> Iterator[ChecksumWriter]:
    with storage.open_write(storage.join(run.staging, path)) as file:
        yield ChecksumWriter(file)


def staged(path: str, writer: ChecksumWriter, footer_checksum: str | None = None) -> OutputFile:
    return OutputFile(
        path=path, size=writer.size, checksum=writer.checksum, footer_checksum=footer_checksum
    )


def stage_table(run: Run, path: str, schema: pa.Schema, table: pa.Table) -> OutputFile:
    """Stages a file of the provenance."""
    with stage(run, path) as file, table_writer(file, schema) as add:
        add(table)
    return staged(path, file)


def replacement(run: Run, manifest: Manifest, replaces: str | None) -> Journal:
    """Stages the manifest of a new dataset, which may take the place of the build `replaces`."""
    paths = [file.path for file in manifest.files]
    old = _expected(run, replaces)
    obsolete = sorted({file.path for file in old.files}.difference(paths)) if old else []
    _stage_manifest(run.staging, manifest)
    return Journal(
        run_id=run.run_id, obsolete=[MANIFEST, *obsolete], files=paths, indexes=[MANIFEST]
    )


def extension(run: Run, old: Manifest, files: Sequence[OutputFile]) -> Journal:
    """Stages the manifest of a dataset that gains `files`, and is valid all the while."""
    _expected(run, old.build_id)
    by_path = {file.path: file for file in [*old.files, *files]}
    listed = [by_path[path] for path in sorted(by_path)]
    _stage_manifest(run.staging, msgspec.structs.replace(old, files=listed))
    paths = [file.path for file in files]
    return Journal(run_id=run.run_id, obsolete=[], files=paths, indexes=[MANIFEST])


def _expected(run: Run, build_id: str | None) -> Manifest | None:
    old = find_manifest(run.output.folder)
    if (old.build_id if old else None) != build_id:
        raise taken(run.output)
    return old


def _stage_manifest(staging: str, manifest: Manifest) -> None:
    storage.write(storage.join(staging, MANIFEST), encode_manifest(manifest))


def refuse_foreign_files(output: str, old: Manifest | None) -> None:
    """Refuses an output in which the dataset would replace, or be mixed with, others' files."""
    ours = {file.path for file in old.files} if old else set()
    for folder, pattern in OWN_PATH.items():
        for name in storage.sizes(storage.join(output, folder)):
            if pattern.fullmatch(name) and f"{folder}/{name}" not in ours:
                raise UsageError(
                    f"{storage.join(output, folder, name)} is listed in no manifest.json here, so "
                    "it may be someone's data; move or delete it, or choose another --output"
                )


def refuse_unusable(output: str, names: Iterable[str] = (*OWN_PATH, INDEX_MAPS_FOLDER)) -> None:
    """Publishing renames files into these folders of the dataset, and must not fail halfway."""
    for folder in (storage.join(output, name) for name in names if name):
        if storage.is_local(folder) and os.path.lexists(folder):
            if not os.path.isdir(refuse_link(folder)) or os.path.ismount(folder):
                raise UsageError(
                    f"{folder} must be a folder on the same disk as {output}; move it away or "
                    "choose another --output"
                )
            storage.check_writable(folder)
