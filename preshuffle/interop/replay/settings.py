"""The settings of a replay."""

import math
from dataclasses import dataclass

from preshuffle.building.settings import RunSettings
from preshuffle.errors import UsageError
from preshuffle.options import Group, option
from preshuffle.planning.settings import RowSettings

# GPT-NeoX asks each of its train-data-paths for this much more than training needs.
_MARGIN = 1.005


@dataclass(frozen=True, kw_only=True)
class PlaceSettings(Group):
    """Input and output."""

    input: str = option(
        "",
        "The corpus: P, P.bin or P.idx. The .bin may be cut into slices, P-00000-of-00020.bin and "
        "so on.",
        metavar="PREFIX",
    )
    index_maps: str | None = option(
        None,
        "A folder that holds the run's doc_idx, sample_idx and shuffle_idx .npy files. Default: "
        "compute them, and write them to idxmaps-npy/.",
        metavar="DIR",
    )
    output: str = option("", "The folder or bucket URL to write the dataset to.", metavar="DIR")
    overwrite: bool = option(
        False, "Replace a finished dataset. The old one stays whole until the new one is ready."
    )


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Group):
    """The training run."""

    steps: int | None = option(
        None, "Batches to write: the run's train-iters. Optional with --preshuffled.", minimum=1
    )
    seq_length: int = option(2048, "The run's seq-length. A row has one token more.", minimum=1)
    batch_size: int = option(1024, "Rows in one training step, over all devices.", minimum=1)
    batches_per_chunk: int = option(
        1000, "Batches in one Parquet file: usually the steps between checkpoints.", minimum=1
    )
    seed: int = option(1234, "The run's seed.", minimum=0, maximum=2**32 - 1)
    samples: int | None = option(
        None,
        "The samples that the run asked for, as in the maps' names. Set it to write only the "
        "start of a longer run. Default: steps x batch-size x 1.005, rounded up.",
        metavar="S",
        minimum=1,
    )
    preshuffled: bool = option(False, "The sequences already are the rows, in training order.")


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(PlaceSettings, TrainingSettings, RunSettings):
    """Every setting of a replay."""

    work_dir: str | None = option(
        None, "Keep scratch files here. Default: a hidden folder in the output.", metavar="DIR"
    )
    partitions: int | None = option(
        None,
        "About how many pieces the stream is planned in. Default: chosen from its size.",
        minimum=1,
        maximum=2**20,
    )
    block_size: float | None = option(
        None,
        "MiB of the .bin that a worker reads at once. Default: 32 here, 256 on a cluster.",
        metavar="MIB",
        minimum=0.000001,
        maximum=1024,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.input:
            raise UsageError("--input is required: name a .bin/.idx pair")
        if self.preshuffled and (self.index_maps or self.samples):
            flag = "--index-maps" if self.index_maps else "--samples"
            raise UsageError(f"--preshuffled keeps the order of the file; leave out {flag}")
        if not (self.steps or self.preshuffled):
            raise UsageError("--steps is required: the order depends on the length of the run")
        # Refuses a batch that the format cannot hold.
        RowSettings(seq_length=self.seq_length, batch_size=self.batch_size)

    @property
    def row_length(self) -> int:
        return self.seq_length + 1

    @property
    def samples_asked(self) -> int:
        """In floating point, as upstream: 143,000 steps of 1,024 rows give 147,164,160."""
        return self.samples or math.ceil((self.steps or 0) * self.batch_size * _MARGIN)
