"""Adds the detokenized files to a finished dataset."""

import contextlib
import itertools
from collections.abc import Iterator

from preshuffle import storage
from preshuffle.building.texts import TextPart, join_text_parts, write_text_part
from preshuffle.formats.hashing import file_checksum
from preshuffle.formats.layout import DETOKENIZED_FOLDER, Chunk
from preshuffle.formats.manifest import Manifest, OutputFile, read_manifest
from preshuffle.formats.stages import Stage
from preshuffle.inspecting.sweep import BatchRange, batch_ranges, choose_workers, sweep
from preshuffle.running.datasets import (
    DatasetOutput,
    extension,
    refuse_foreign_files,
    refuse_unusable,
)
from preshuffle.running.output import lock, publish
from preshuffle.running.run import begin, new_run, tidy
from preshuffle.tokenizing.decoder import dataset_decoder


def detokenize(root: str, workers: int | None = None) -> tuple[Manifest, int]:
    """Writes the files that are missing or damaged. Returns the new manifest and their number."""
    dataset_decoder(root, read_manifest(root))
    storage.check_writable(root)
    run = new_run(DatasetOutput.at(root))
    with lock(run.output), contextlib.ExitStack() as stack:
        stack.callback(tidy, run)
        manifest = read_manifest(root)
        refuse_foreign_files(root, manifest)
        refuse_unusable(root, [DETOKENIZED_FOLDER])
        begin(run)
        if files := list(_stage(root, manifest, run.staging, workers)):
            publish(run.output, extension(run, manifest, files))
        return read_manifest(root), len(files)


def _stage(root: str, manifest: Manifest, staging: str, asked: int | None) -> Iterator[OutputFile]:
    """Joins each chunk in this process, while the workers decode what comes next."""
    alone = [Stage(root, manifest, manifest.splits["train"].layout.numbers)]
    whole, workers = _whole_files(root, manifest), choose_workers(alone, asked)
    wanted = [s for s in batch_ranges(alone, workers) if s.chunk.text_path not in whole]
    decoded = sweep(_decode, wanted, workers, staging)
    for chunk, parts in itertools.groupby(decoded, key=lambda each: each[0]):
        yield join_text_parts(staging, chunk, _removing(part for _, part in parts))


def _whole_files(root: str, manifest: Manifest) -> set[str]:
    paths = {c.text_path for split in manifest.splits.values() for c in split.layout.chunks()}
    whole = set()
    for file in manifest.files:
        with contextlib.suppress(FileNotFoundError):
            url = storage.join(root, file.path)
            if file.path in paths and file_checksum(url) == file.checksum:
                whole.add(file.path)
    return whole


def _decode(part: BatchRange, staging: str) -> tuple[Chunk, TextPart]:
    url = storage.join(staging, f"{part.layout.split}-{part.batches.start}")
    return part.chunk, write_text_part(url, part.decoder(), part.layout, part.read())


def _removing(parts: Iterator[TextPart]) -> Iterator[TextPart]:
    for part in parts:
        yield part
        storage.remove(part.url)
