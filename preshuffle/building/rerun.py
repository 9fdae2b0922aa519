"""Decides whether a build may write to its output, and whether it has anything to do."""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from typing import Any

from preshuffle import options, storage
from preshuffle.building.settings import DATA_GROUPS, Settings
from preshuffle.errors import DataError, UsageError
from preshuffle.formats.hashing import file_checksum
from preshuffle.formats.layout import DETOKENIZED_FOLDER, OWN_PATH
from preshuffle.formats.manifest import InputFile, Manifest, TokenizerSpec
from preshuffle.reading.shards import Shard


@contextlib.contextmanager
def lock_output(output: str) -> Iterator[None]:
    """Keeps other builds out of a local output. The lock goes with the process that holds it."""
    if not output:
        raise UsageError("--output is required: say where to write")
    if not storage.is_local(output):
        yield
        return
    output = storage.absolute(output)
    if os.path.isfile(output):
        raise UsageError(f"--output {output} is a file; name a folder")
    existed = os.path.exists(output)
    os.makedirs(output, exist_ok=True)
    descriptor = os.open(output, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            existed = True
            raise DataError(f"another build is writing to {output}; wait for it to end") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder. Publishing checks again.
        yield
    finally:
        if not existed and not os.listdir(output):
            os.rmdir(output)
        os.close(descriptor)


def refuse_foreign_files(output: str, old: Manifest | None) -> None:
    """Refuses an output in which the dataset would replace, or be mixed with, others' files."""
    ours = {file.path for file in old.files} if old else set()
    for folder, pattern in OWN_PATH.items():
        _refuse_unusable(output, storage.join(output, folder))
        for name in storage.sizes(storage.join(output, folder)):
            if pattern.fullmatch(name) and f"{folder}/{name}" not in ours:
                raise UsageError(
                    f"{storage.join(output, folder, name)} is listed in no manifest.json here, so "
                    "it may be someone's data; move or delete it, or choose another --output"
                )


def _refuse_unusable(output: str, folder: str) -> None:
    """Publishing renames files into `folder`, and must not fail halfway."""
    if not (storage.is_local(folder) and os.path.lexists(folder)):
        return
    if not os.path.isdir(folder) or os.stat(folder).st_dev != os.stat(output).st_dev:
        raise UsageError(
            f"{folder} must be a folder on the same disk as {output}; move it away or choose "
            "another --output"
        )


def refuse_missing_texts(settings: Settings, old: Manifest) -> None:
    if settings.detokenized and not old.has(DETOKENIZED_FOLDER):
        raise UsageError(
            f"{settings.output} is already built, without --detokenized; add the text with "
            f"`preshuffle detokenize {settings.output}`"
        )


def difference(
    output: str,
    old: Manifest,
    settings: Settings,
    tokenizer: TokenizerSpec,
    filters_checksum: str,
    shards: Sequence[Shard],
) -> str | None:
    """Says why the finished dataset is not the one asked for, or returns None if it is."""
    asked = options.values(settings, *DATA_GROUPS)
    defaults = options.values(Settings(input=settings.input, output=output), *DATA_GROUPS)
    # The same tokenizer under another name or revision gives the same rows.
    for name in sorted(asked.keys() - {"tokenizer", "tokenizer_revision"}):
        was = old.settings.get(name, defaults[name])
        if _meaning(name, was, settings) != _meaning(name, asked[name], settings):
            return f"was built with --{name.replace('_', '-')} {was}, not {asked[name]}"
    if old.tokenizer is None or old.tokenizer.hash != tokenizer.hash:
        return "was built with another tokenizer"
    if old.filters_checksum != filters_checksum:
        return "was built with other evaluation texts or another filter function"
    if not shards:
        return "holds a finished dataset"
    return files_difference(output, old, shards)


def files_difference(output: str, old: Manifest, shards: Sequence[Shard]) -> str | None:
    """Says that the dataset was made from other files than `shards`, or has lost its own."""
    if len(old.inputs) != len(shards):
        return f"was built from {len(old.inputs):,} shards, not {len(shards):,}"
    for was_input, shard in zip(old.inputs, shards, strict=True):
        if not _same_input(was_input, shard):
            return f"was built from other input ({shard.name} differs)"
    present = {
        f"{folder}/{name}": size
        for folder in {file.path.partition("/")[0] for file in old.files}
        for name, size in storage.sizes(storage.join(output, folder)).items()
    }
    for file in old.files:
        if present.get(file.path) != file.size:
            return f"is damaged ({file.path})"
    return None


def _meaning(name: str, value: Any, settings: Settings) -> Any:
    """Looks past spellings that give the same rows."""
    if name == "overlap" and value is None:
        return settings.usual_overlap
    return sorted(value) if name in ("repeat", "weight") else value


def _same_input(was: InputFile, shard: Shard) -> bool:
    if (was.name, was.size, was.source) != (shard.name, shard.size, shard.source):
        return False
    untouched = shard.version and (was.url, was.version) == (
        storage.shown(shard.url),
        shard.version,
    )
    return bool(untouched) or file_checksum(shard.url) == was.checksum
