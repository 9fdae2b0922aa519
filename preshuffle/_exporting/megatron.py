"""Rows as a .bin/.idx pair, each row one sequence and one document. A part is a small pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from preshuffle import _storage
from preshuffle._exporting.job import SCRATCH_NAME, StagedPart, Target
from preshuffle._loading.rows import Rows
from preshuffle._megatron.index import megatron_dtype, write_index
from preshuffle._megatron.merge import check_pair, concatenate, output_prefix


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
        prefix, count = _storage.join(scratch, str(number)), len(rows)
        _storage.write(f"{prefix}.bin", rows.tokens.data)
        with _storage.open_write(f"{prefix}.idx") as file:
            documents = np.arange(count + 1)
            write_index(file, rows.tokens.dtype, [rows.lengths], [documents], count, count)
        return StagedPart(number, count, rows.tokens.nbytes)

    def publish(self, scratch: str, parts: Sequence[StagedPart]) -> None:
        pairs = [check_pair(_storage.join(scratch, str(part.number))) for part in parts]
        concatenate(pairs, self._prefix)
