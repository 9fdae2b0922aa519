"""What the commands share that write loose files, which no manifest lists."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from preshuffle import storage
from preshuffle.errors import DataError
from preshuffle.formats.journal import Journal
from preshuffle.formats.manifest import require_balance
from preshuffle.formats.megatron import strip_suffix
from preshuffle.formats.metadata import from_json, to_json
from preshuffle.reading.shards import Listing
from preshuffle.running.counts import Counts, add_up
from preshuffle.running.output import refuse_existing, remove_empty
from preshuffle.running.run import Run, conclude


class PlannedFile(msgspec.Struct, frozen=True):
    """A file, or the prefix of a pair, within the output's folder, and what it is joined from."""

    path: str
    pieces: list[Any]


class Result(msgspec.Struct, frozen=True):
    """What a run tells its launcher. `empty` are the files that hold no document."""

    counts: Counts
    empty: list[str] = []


class FileList(msgspec.Struct, frozen=True):
    files: list[PlannedFile]
    counts: Counts


def list_files(paths: Iterable[str], pieces: Iterable[tuple[str, Any]], counts: Counts) -> FileList:
    """Gives each path its pieces, in the order given, once all documents are accounted for."""
    if not counts.kept:
        reasons = ", ".join(f"{count:,} as {reason}" for reason, count in counts.dropped.items())
        if reasons:
            raise DataError(f"every record was dropped ({reasons}); check the input and filters")
        raise DataError("the input holds no documents; check --input")
    require_balance(counts.documents)
    files = {path: PlannedFile(path, []) for path in paths}
    for path, piece in pieces:
        files[path].pieces.append(piece)
    return FileList(list(files.values()), counts)


def each_file(run: Run, listed: FileList) -> list[PlannedFile]:
    return listed.files


def result_of(listed: FileList, written: Iterable[Counts]) -> Result:
    empty = sorted(file.path for file in listed.files if not file.pieces)
    return Result(add_up([listed.counts, *written]), empty)


def publish_files(
    run: Run,
    stage: Callable[[], tuple[Sequence[str], Sequence[str]]],
    result: Result,
    replace: bool,
) -> Iterator[Any]:
    """Ends a graph. `stage` returns the paths of all staged files, and those of obsolete ones."""

    def draw_up() -> Journal:
        paths, obsolete = stage()
        refuse_existing((storage.join(run.output.folder, path) for path in paths), replace)
        last = run.output.result_path(run.run_id)
        storage.write(storage.join(run.staging, last), to_json(result))
        indexes = dict.fromkeys(filter(re.compile(r"index\.json|.*\.idx").fullmatch, paths))
        return Journal(
            run_id=run.run_id,
            obsolete=[*indexes, *obsolete],
            files=[path for path in paths if path not in indexes],
            indexes=[*indexes, last],
        )

    return conclude(run, draw_up)


def take_result(run: Run) -> Result:
    """Returns the result of a finished run, and removes the last of its scratch files."""
    url = storage.join(run.output.folder, run.output.result_path(run.run_id))
    result = from_json(storage.read(url), Result)
    storage.remove(url)
    remove_empty(url.rpartition("/")[0], up_to=run.output.folder)
    return result


def pair_names(listing: Listing) -> set[str]:
    return {shard.name for shard in listing.shards if strip_suffix(shard.url) != shard.url}


def passing_over(listing: Listing, names: set[str]) -> Listing:
    shards = [shard for shard in listing.shards if shard.name not in names]
    return Listing(shards, sorted({*listing.passed_over, *names}), listing.warnings)
