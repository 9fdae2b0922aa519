"""What every step of a replay knows."""

from dataclasses import dataclass

from preshuffle.building.job import DatasetRun
from preshuffle.formats.manifest import OutputFile
from preshuffle.interop.replay.corpus import Corpus
from preshuffle.interop.replay.settings import ReplaySettings
from preshuffle.reading.shards import Shard


@dataclass(frozen=True, kw_only=True)
class Stream:
    """The figures of the stream, which the launcher has laid out in `stretches` scratch files."""

    stretches: int
    stride: int
    tokens: int
    # The rows to write, and the tokens that lie in two of them.
    rows: int
    shared: int
    # The corpus's sequences; those that are in the stream, and their tokens, counted once.
    sequences: int
    used_sequences: int
    used_tokens: int


@dataclass(frozen=True, kw_only=True)
class Replay(DatasetRun):
    """A prepared replay."""

    settings: ReplaySettings
    corpus: Corpus
    # The .idx and any given maps: the inputs that hold no tokens.
    other_inputs: tuple[Shard, ...]
    # The maps that are files of the dataset.
    maps: tuple[OutputFile, ...]
    stream: Stream
    block_tokens: int

    @property
    def inputs(self) -> tuple[Shard, ...]:
        return (*self.corpus.slices, *self.other_inputs)
