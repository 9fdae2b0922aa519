"""The settings of an export."""

from dataclasses import dataclass
from typing import Literal

from preshuffle.errors import UsageError
from preshuffle.options import Group, option


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Group):
    """Export."""

    format: Literal["megatron", "mds"] | None = option(
        None, "A Megatron .bin/.idx pair, or a folder for Mosaic's streaming library."
    )
    output: str = option(
        "", "For megatron, the prefix of X.bin and X.idx. For mds, a folder.", metavar="X"
    )
    split: Literal["train", "validation"] = option("train", "The split to export.")
    overwrite: bool = option(False, "Replace an existing output, once the new one is ready.")
    part_size: float = option(
        64.0,
        "MiB of rows that a worker encodes at once. For mds, the largest size of a file.",
        metavar="MIB",
        minimum=0.000001,
        maximum=1024,
    )
    workers: int | None = option(
        None, "Processes on this machine. Default: all usable cores.", minimum=1, maximum=1024
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format is None:
            raise UsageError("--format is required: choose megatron or mds")
        if not self.output:
            raise UsageError("--output is required: say where to write")
