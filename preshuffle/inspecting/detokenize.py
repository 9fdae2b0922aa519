"""Adds the detokenized files to a finished dataset."""

import contextlib
import itertools
from collections.abc import Iterator

from preshuffle import storage
from preshuffle.building.texts import TextPart, join_text_parts, write_text_part
from preshuffle.formats.hashing import file_checksum
from preshuffle.formats.layout import DETOKENIZED_FOLDER, Chunk
from preshuffle.formats.manifest import Manifest, OutputFile, find_manifest
from preshuffle.formats.stages import Stage
from preshuffle.inspecting.opening import Opened, StoredTokenizer
from preshuffle.inspecting.sweep import BatchRange, batch_ranges, choose_workers, sweep
from preshuffle.running.counts import Counts
from preshuffle.running.datasets import (
    DatasetOutput,
    extension,
    refuse_foreign_files,
    refuse_unusable,
)
from preshuffle.running.output import Output, lock, publish
from preshuffle.running.pool import usable_cores
from preshuffle.running.results import Result, publish_files, take_result
from preshuffle.running.run import Run, begin, end_run, new_run, tidy


def detokenize(
    root: str, workers: int | None = None, tokenizer: str | None = None
) -> tuple[Manifest | None, int]:
    """Writes the files that are missing or damaged. Returns any new manifest and their number.

    Nothing says which tokenizer a text is from, unless the dataset has its own. So a named one
    writes all files again.
    """
    (opened := _open(root, tokenizer)).decoder()
    storage.check_writable(root)
    run = new_run(
        DatasetOutput.at(root) if opened.run else _beside_chunks(root), cores=usable_cores()
    )
    with lock(run.output), contextlib.ExitStack() as stack:
        stack.callback(tidy, run)
        opened = _open(root, tokenizer)
        if manifest := opened.run[0].manifest if opened.run else None:
            refuse_foreign_files(root, manifest)
        refuse_unusable(root, [DETOKENIZED_FOLDER])
        begin(run)
        whole = _whole_files(root, manifest) if manifest and not opened.named else set()
        files = list(_stage(opened, run, whole, workers))
        if manifest and files:
            publish(run.output, extension(run, manifest, files))
        elif files:
            _publish_beside_chunks(run, [file.path for file in files])
        return find_manifest(root), len(files)


def _open(root: str, tokenizer: str | None) -> Opened:
    """A stage is taken alone."""
    manifest = find_manifest(root)
    alone = [Stage(root, manifest, manifest.splits["train"].layout.numbers)] if manifest else []
    return Opened(root, alone).using(tokenizer)


def _beside_chunks(root: str) -> Output:
    paths = rf"{DETOKENIZED_FOLDER}/(?:train|validation)-[^/]*\.parquet"
    return Output(url=root, folder=root, hidden_name=".detokenized.preshuffle", paths=paths)


def _publish_beside_chunks(run: Run, paths: list[str]) -> None:
    list(publish_files(run, lambda: (paths, []), Result(Counts()), replace=True))
    if not run.publishes_at_once:
        list(end_run(run, ()))
    take_result(run)


def _stage(opened: Opened, run: Run, whole: set[str], asked: int | None) -> Iterator[OutputFile]:
    """Joins each chunk in this process, while the workers decode what comes next."""
    workers = choose_workers(sections := opened.sections(), asked, run)
    wanted = [s for s in batch_ranges(sections, workers) if s.chunk.text_path not in whole]
    decoded = sweep(_decode, wanted, workers, opened.tokenizer_for(run), run.staging)
    for chunk, parts in itertools.groupby(decoded, key=lambda each: each[0]):
        yield join_text_parts(run.staging, chunk, _removing(part for _, part in parts))


def _whole_files(root: str, manifest: Manifest) -> set[str]:
    paths = {c.text_path for split in manifest.splits.values() for c in split.layout.chunks()}
    whole = set()
    for file in manifest.files:
        with contextlib.suppress(FileNotFoundError):
            url = storage.join(root, file.path)
            if file.path in paths and file_checksum(url) == file.checksum:
                whole.add(file.path)
    return whole


def _decode(part: BatchRange, tokenizer: StoredTokenizer, staging: str) -> tuple[Chunk, TextPart]:
    url = storage.join(staging, f"{part.layout.split}-{part.batches.start}")
    return part.chunk, write_text_part(url, tokenizer.decoder(), part.layout, part.read())


def _removing(parts: Iterator[TextPart]) -> Iterator[TextPart]:
    for part in parts:
        yield part
        storage.remove(part.url)
