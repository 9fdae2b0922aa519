"""Publishes loose files, which no manifest lists, and tells the launcher what the run did."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from preshuffle import storage
from preshuffle.formats.journal import Journal
from preshuffle.formats.metadata import from_json, to_json
from preshuffle.running.counts import Counts
from preshuffle.running.output import refuse_existing, remove_empty
from preshuffle.running.run import Run, conclude


class Result(msgspec.Struct, frozen=True):
    """What a run tells its launcher. `empty` are the files that hold no document."""

    counts: Counts
    empty: list[str] = []
    details: list[Any] = []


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
