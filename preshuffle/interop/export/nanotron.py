"""Rows as the .ds files that nanotron reads through datatrove. A part is one file.

A .ds holds bare ids. Its .index has the end of each document, and .metadata names the tokenizer.
"""

import re
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from preshuffle import storage
from preshuffle.formats.manifest import Manifest
from preshuffle.loading.boundaries import Boundaries, bounds_of
from preshuffle.messages import amount, as_line, listed, warn
from preshuffle.running.output import Output
from preshuffle.running.run import Run

_ENDINGS = (".ds", ".ds.index", ".ds.metadata")
# No other program writes these names, so --overwrite may delete them.
PATHS = r"preshuffle-[0-9]{5,}\.ds(?:\.index|\.metadata)?"


class Description(msgspec.Struct, frozen=True):
    """What the files beside a .ds need to know of the dataset."""

    tokenizer: str
    boundaries: Boundaries

    @classmethod
    def of(cls, manifest: Manifest | None) -> "Description":
        name = manifest.tokenizer.name if manifest and manifest.tokenizer else "Unknown Tokenizer"
        # A bar ends the name.
        return cls(as_line(name).replace("|", r"\x7c"), Boundaries.of(manifest))


def warn_of_other_files(output: Output) -> None:
    names = [name for name in storage.entries(output.folder) if name.endswith(".ds")]
    if others := [n for n in names if not re.fullmatch(PATHS, n) and not n.startswith(".")]:
        warn(f"{storage.shown(output.url)} also holds {listed(others)}, which nanotron will read")


def file_names(number: int, parts: int) -> list[str]:
    """Readers sort the names as text, so all have one width."""
    return [f"preshuffle-{number:0{max(5, len(str(parts)))}}{ending}" for ending in _ENDINGS]


def stage_files(run: Run, names: list[str], rows: NDArray[Any], about: Description) -> None:
    """Takes a line for each row. The end of a row also ends a document."""
    ends = bounds_of(about.boundaries.starts(rows))[1:].astype("<u8")
    metadata = f"{about.tokenizer}|{rows.itemsize}\n{rows.size}\n{amount(rows.size, 'T')}"
    contents = np.ravel(rows).data.cast("B"), ends.data.cast("B"), memoryview(metadata.encode())
    for name, content in zip(names, contents, strict=True):
        storage.write(storage.join(run.staging, name), content)
