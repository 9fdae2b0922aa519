"""Settings that shape rows and batches."""

from dataclasses import dataclass
from typing import Literal

from preshuffle._errors import UsageError
from preshuffle._options import Group, option

# A batch is one row group, which readers hold in memory and index with 32 bits.
LARGEST_BATCH_TOKENS = 2**28


@dataclass(frozen=True, kw_only=True)
class RowSettings(Group):
    """Rows and batches."""

    seq_length: int = option(
        2048, "Tokens from the start of one row to the start of the next.", minimum=1
    )
    overlap: int | None = option(
        None,
        "Extra tokens at the end of a row, shared with the next row of the stream. The default, "
        "1, gives a trainer seq-length inputs and as many labels.",
        minimum=0,
    )
    batch_size: int = option(1024, "Rows in one training step, over all devices.", minimum=1)
    batches_per_chunk: int = option(
        1000, "Batches in one Parquet file: usually the steps between checkpoints.", minimum=1
    )
    seed: int = option(1234, "Chooses the order of documents and rows.", minimum=0)
    shuffle: Literal["both", "documents", "rows", "none"] = option(
        "both",
        "What to shuffle: documents before packing, rows after it, both or neither. Unshuffled "
        "documents keep their input order, with shards sorted by path.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.row_length - self.seq_length > self.seq_length:
            raise UsageError(
                f"--overlap {self.overlap} is more than --seq-length {self.seq_length}; lower it"
            )
        if self.batch_size * self.row_length > LARGEST_BATCH_TOKENS:
            raise UsageError(
                f"a batch of {self.batch_size:,} rows of {self.row_length:,} tokens is over the "
                f"limit of {LARGEST_BATCH_TOKENS:,} tokens; --batch-size counts rows, not tokens"
            )

    @property
    def row_length(self) -> int:
        return self.seq_length + (1 if self.overlap is None else self.overlap)

    @property
    def shuffles_documents(self) -> bool:
        return self.shuffle in ("both", "documents")

    @property
    def shuffles_rows(self) -> bool:
        return self.shuffle in ("both", "rows")
