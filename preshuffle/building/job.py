"""What every step knows: the settings, the tokenizer and where files go."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from preshuffle import storage
from preshuffle.building.settings import Settings
from preshuffle.formats.layout import SCRATCH_FOLDER, token_type
from preshuffle.formats.manifest import TokenizerSpec
from preshuffle.running.run import Run

_MIB = 2**20
# The two folders that builds make in a work folder.
STORES_FOLDER, RUNS_FOLDER = "preshuffle-tokens", "preshuffle-runs"


@dataclass(frozen=True, kw_only=True)
class DatasetRun(Run):
    """A run that assembles spans into a dataset and publishes it, wherever they come from."""

    output: str
    # The build_id of the dataset that this run may replace.
    replaces: str | None
    part_size: float | None

    @property
    def staging(self) -> str:
        return staging_folder(self.output, self.run_id)


@dataclass(frozen=True, kw_only=True)
class Job(DatasetRun):
    """A prepared build.

    Get one from `pipeline.prepare` and hand it to the transforms; its fields are not public.
    """

    settings: Settings
    tokenizer: TokenizerSpec
    # Of what the filters took from files: evaluation texts, the code of a user's function.
    filters_checksum: str
    # Blocks and receipts, which later builds may reuse.
    store: str

    @property
    def tokenizer_url(self) -> str:
        return storage.join(self.scratch, self.tokenizer.file)

    @property
    def filters_url(self) -> str:
        return storage.join(self.scratch, "filters")

    @property
    def token_type(self) -> np.dtype[Any]:
        return token_type(self.tokenizer.highest_id)

    def partitions(self, index_rows: int) -> int:
        """Chooses in how many pieces to handle a table of documents or spans."""
        rows_each = 2**18 if self.local else 2**22
        enough_to_share = min(self.workers, 1 + index_rows // 2**14)
        return self.settings.partitions or max(enough_to_share, -(-index_rows // rows_each))


def size_in_bytes(mebibytes: float | None, local: bool) -> int:
    """Sizes a block or a part. Parcels number blocks x parts, so a cluster takes larger ones."""
    return int((mebibytes or (32 if local else 256)) * _MIB)


def staging_folder(output: str, run_id: str) -> str:
    """Where a dataset's files wait until all of them are written."""
    return storage.join(output, SCRATCH_FOLDER, "staging", run_id)
