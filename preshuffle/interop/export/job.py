"""What every step of an export knows, and what each format provides."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from preshuffle.loading.reader import RowReader
from preshuffle.loading.rows import Rows
from preshuffle.running.run import Run

SCRATCH_NAME = ".preshuffle-export"


@dataclass(frozen=True)
class StagedPart:
    """A part that waits in the scratch folder."""

    number: int
    rows: int
    size: int
    checksum: str = ""


class Target(abc.ABC):
    """An output in one format. Construction refuses a place that may not be written."""

    # The folder for scratch files, on the output's file system.
    runs: str

    @abc.abstractmethod
    def token_type(self, highest_id: int) -> np.dtype[Any]: ...

    @abc.abstractmethod
    def rows_within(self, size: int, row_bytes: int) -> int:
        """Returns how many rows, of so many bytes of tokens each, fit in a part of `size` bytes."""

    @abc.abstractmethod
    def stage(self, scratch: str, number: int, rows: Rows) -> StagedPart:
        """Writes one part to the scratch folder."""

    @abc.abstractmethod
    def publish(self, scratch: str, parts: Sequence[StagedPart]) -> None:
        """Makes the output from all parts, its index last. It may be repeated if it fails."""


@dataclass(frozen=True, kw_only=True)
class Export(Run):
    """A prepared export. A part is `part_rows` consecutive rows."""

    reader: RowReader
    target: Target
    dtype: np.dtype[Any]
    part_rows: int

    @property
    def rows(self) -> int:
        return len(self.reader.catalog.places)

    @property
    def parts(self) -> int:
        return -(-self.rows // self.part_rows)

    def places(self, part: int) -> range:
        return self.reader.catalog.places[part * self.part_rows :][: self.part_rows]
