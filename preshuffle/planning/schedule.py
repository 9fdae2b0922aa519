"""Turns the totals of the selected documents into the streams to be laid out."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from preshuffle.arrays import column
from preshuffle.errors import DataError, UsageError
from preshuffle.formats.documents import count_dropped, is_kept
from preshuffle.formats.layout import Split
from preshuffle.planning import mixing
from preshuffle.planning.mixing import Ring
from preshuffle.planning.packing import whole_rows
from preshuffle.planning.settings import RecipeSettings

MOST_EPOCHS = 10_000


@dataclass(frozen=True)
class Selection:
    """The totals of one partition of the index."""

    training: dict[str, Ring]
    held_out_documents: int
    held_out_tokens: int
    dropped: Counter[str]

    def __add__(self, other: "Selection") -> "Selection":
        return Selection(
            mixing.merge_rings([self.training, other.training]),
            self.held_out_documents + other.held_out_documents,
            self.held_out_tokens + other.held_out_tokens,
            self.dropped + other.dropped,
        )


@dataclass(frozen=True)
class Stream:
    """Documents that are shuffled and packed together: one epoch, or the validation split."""

    split: Split
    epoch: int
    seed: int
    documents: int
    tokens: int


@dataclass(frozen=True)
class Schedule:
    rings: dict[str, Ring]
    quotas: dict[str, int]
    streams: list[Stream]
    records: int


def count_selection(index: pa.Table, settings: RecipeSettings) -> Selection:
    kept, held_out = is_kept(index), column(index, "held_out")
    needed = index.select(["hash_high", "hash_low", "copy", "length", "source"])
    return Selection(
        training=mixing.count_rings(needed.filter(kept & ~held_out), settings),
        held_out_documents=int((kept & held_out).sum()),
        held_out_tokens=int(mixing.usable_tokens(index, settings)[kept & held_out].sum()),
        dropped=count_dropped(index),
    )


def make_schedule(
    selections: Iterable[Selection], records: int, settings: RecipeSettings
) -> Schedule:
    total = sum(selections, Selection({}, 0, 0, Counter()))
    rings, held_out = total.training, total.held_out_documents
    if not rings:
        counts = total.dropped + Counter({"held out": held_out})
        listed = ", ".join(f"{count:,} {reason}" for reason, count in sorted(counts.items()))
        raise DataError(f"every document was dropped ({listed}); check the input and the filters")
    quotas = mixing.set_quotas(rings, settings)
    streams = _epochs(rings, quotas, settings)
    if settings.validation_fraction:
        # Its own seed, so that runs with different seeds are judged on the very same rows.
        streams.append(Stream("validation", 0, 0, held_out, total.held_out_tokens))
    return Schedule(rings, quotas, streams, records)


def _epochs(
    rings: dict[str, Ring], quotas: dict[str, int], settings: RecipeSettings
) -> list[Stream]:
    """Returns epochs until they are sure to hold `settings.steps` batches."""
    streams: list[Stream] = []
    batches = 0
    for epoch in itertools.count():
        passes = [(ring, ring.passes(quotas[name], epoch)) for name, ring in rings.items()]
        documents = sum(int(ring.documents @ counts) for ring, counts in passes)
        tokens = sum(int(ring.tokens @ counts) for ring, counts in passes)
        streams.append(Stream("train", epoch, settings.seed, documents, tokens))
        batches += fewest_rows(documents, tokens, settings) // settings.batch_size
        if batches >= (settings.steps or 0):
            break
        if not batches:
            raise too_little(streams[0], settings)
        if len(streams) == MOST_EPOCHS:
            raise UsageError(
                f"--steps {settings.steps} takes over {MOST_EPOCHS:,} epochs of this input, which "
                f"give {batches:,} batches; add input or lower --steps"
            )
    return streams


def fewest_rows(documents: int, tokens: int, settings: RecipeSettings) -> int:
    """Counts a stream's rows: exactly, but for best-fit, which may need a few more."""
    if settings.packing == "truncate":
        return documents
    if settings.packing == "best-fit":
        return -(-tokens // settings.row_length)
    return whole_rows(tokens, settings.stride, settings.row_length)


def too_little(stream: Stream, settings: RecipeSettings) -> DataError:
    if stream.split == "validation":
        return DataError(
            f"the {stream.documents:,} held-out documents have {stream.tokens:,} tokens, too few "
            "for one row; raise --validation-fraction"
        )
    mixed = "after --repeat and --weight, which take whole documents, " * settings.mixes
    if settings.packing == "truncate":
        return DataError(
            f"{mixed}the input has {stream.documents:,} documents and one batch needs "
            f"{settings.batch_size:,}; add input, or lower --batch-size"
        )
    needed = (settings.batch_size - 1) * settings.stride + settings.row_length
    return DataError(
        f"{mixed}the input has {stream.tokens:,} tokens and one batch needs {needed:,}; "
        "add input, or lower --batch-size or --seq-length"
    )
