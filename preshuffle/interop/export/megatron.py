"""Rows as a .bin/.idx pair, each row one sequence and one document. A part is a small pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from preshuffle import storage
from preshuffle.formats.megatron import megatron_dtype, write_index
from preshuffle.interop.export.job import SCRATCH_NAME, StagedPart, Target
from preshuffle.interop.merge import check_pair, concatenate, output_prefix
from preshuffle.loading.rows import Rows


class MegatronTarget(Target):
    def __init__(self, output: str, overwrite: bool) -> None:
        self._prefix = output_prefix(output, "--output", overwrite)
        folder, _, name = self._prefix.rpartition("/")
        self.runs = f"{folder}/{SCRATCH_NAME}-{name}"

    def token_type(self, highest_id: int) -> np.dtype[Any]:
        return megatron_dtype(highest_id)

    def rows_within(self, size: int, row_bytes: int) -> int:
        return size // row_bytes

    def stage(self, scratch: str, number: int, rows: Rows) -> StagedPart:
        prefix, count = storage.join(scratch, str(number)), len(rows)
        storage.write(f"{prefix}.bin", rows.tokens.data)
        with storage.open_write(f"{prefix}.idx") as file:
            documents = np.arange(count + 1)
            write_index(file, rows.tokens.dtype, [rows.lengths], [documents], count, count)
        return StagedPart(number, count, rows.tokens.nbytes)

    def publish(self, scratch: str, parts: Sequence[StagedPart]) -> None:
        pairs = [check_pair(storage.join(scratch, str(part.number))) for part in parts]
        concatenate(pairs, self._prefix)
