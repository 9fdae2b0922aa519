"""What every step of a replay knows, and all that happens before they run."""

from dataclasses import dataclass
from typing import Any

from preshuffle import options, storage
from preshuffle.building import rerun
from preshuffle.building.job import DatasetRun
from preshuffle.errors import UsageError
from preshuffle.formats.layout import layout_warnings
from preshuffle.formats.manifest import Manifest, OutputFile, TokenizerSpec
from preshuffle.interop.replay.corpus import Corpus, OpenPair, describe, open_pair
from preshuffle.interop.replay.maps import Maps, compute_maps, find_maps
from preshuffle.interop.replay.order import (
    StreamOrder,
    StreamTotals,
    check_maps,
    lay_out,
    mapped_order,
    stored_order,
)
from preshuffle.interop.replay.settings import ReplaySettings, TrainingSettings
from preshuffle.messages import warn
from preshuffle.reading.shards import Shard
from preshuffle.running.run import MANY_SENDERS, Run, begin
from preshuffle.tokenizing.decoder import named_tokenizer

_TOKENS_WORTH_A_PROCESS = 2**22
# A block's spans grow with the epochs. Beyond this many, blocks shrink to make up for it.
_EPOCHS_PER_BLOCK = 4


@dataclass(frozen=True, kw_only=True)
class Replay(DatasetRun):
    """A prepared replay."""

    settings: ReplaySettings
    corpus: Corpus
    # The .idx and any given maps: the inputs that hold no tokens.
    other_inputs: tuple[Shard, ...]
    # The maps that are files of the dataset.
    maps: tuple[OutputFile, ...]
    stream: StreamTotals
    block_tokens: int
    tokenizer: TokenizerSpec | None

    @property
    def tokenizer_url(self) -> str:
        return storage.join(self.scratch, "tokenizer")

    @property
    def inputs(self) -> tuple[Shard, ...]:
        return (*self.corpus.slices, *self.other_inputs)


def launch_replay(settings: ReplaySettings, run: Run) -> Replay | None:
    """Returns a replay that is ready to run, or None if the output is what was asked for."""
    pair = open_pair(settings.input)
    given = find_maps(settings.index_maps, pair.name, settings) if settings.index_maps else None
    others = (pair.index_file, *(describe(array.url) for array in given or ()))
    inputs = (*pair.corpus.slices, *others)
    tokenizer, data = named_tokenizer(settings.tokenizer) if settings.tokenizer else (None, b"")
    old, is_built = rerun.find_dataset(
        run, settings, inputs, lambda old: _difference(old, settings, tokenizer)
    )
    if is_built:
        return None
    asked = (settings.steps or 0) * settings.batch_size * settings.row_length
    worth_starting = 1 + max(asked, pair.arrays.token_count) // _TOKENS_WORTH_A_PROCESS
    run = run.extended(Run, workers=run.workers_for(settings.workers, worth_starting))
    begin(run)
    for warning in layout_warnings(settings.batches_per_chunk, settings.steps):
        warn(warning)
    order, maps = _order(run, old, pair, given, settings)
    stream = lay_out(run, order, pair.arrays, settings)
    block_tokens = _block_tokens(run, pair, stream, settings)
    senders = max(stream.partitions, stream.used_tokens // block_tokens)
    storage.write(storage.join(run.scratch, "tokenizer"), data)
    return run.extended(
        Replay,
        tokenizer=tokenizer,
        small=run.local and senders < MANY_SENDERS,
        replaces=old.build_id if old else None,
        part_size=settings.part_size,
        settings=settings,
        corpus=pair.corpus,
        other_inputs=others,
        maps=tuple(maps),
        stream=stream,
        block_tokens=block_tokens,
    )


def recorded(settings: ReplaySettings) -> dict[str, Any]:
    """Returns the settings that can change the rows."""
    values = options.values(settings, TrainingSettings)
    if settings.preshuffled:
        del values["seed"]
    elif not settings.index_maps:
        values["samples"] = settings.samples_asked
    return values


def _difference(
    old: Manifest, settings: ReplaySettings, tokenizer: TokenizerSpec | None
) -> str | None:
    if not old.is_replay:
        return "holds a dataset that is no replay"
    if tokenizer and not (old.tokenizer and old.tokenizer.hash == tokenizer.hash):
        return "was not replayed with this --tokenizer"
    for name, value in recorded(settings).items():
        if (was := old.settings.get(name, value)) != value:
            return f"was built with --{name.replace('_', '-')} {was}, not {value}"
    return None


def _order(
    run: Run, old: Manifest | None, pair: OpenPair, given: Maps | None, settings: ReplaySettings
) -> tuple[StreamOrder, list[OutputFile]]:
    """Returns the order, and the maps that are to be files of the dataset."""
    if settings.preshuffled:
        return stored_order(pair.arrays, settings), []
    ours = {storage.join(run.output.folder, file.path): file for file in old.files} if old else {}
    if given:
        check_maps(given, pair.arrays, settings.seq_length)
        # Maps of the dataset that is being replaced would otherwise be deleted with it.
        return mapped_order(given, settings), [ours[m.url] for m in given if m.url in ours]
    maps, files = compute_maps(run, pair.name, pair.arrays, settings)
    for url in (storage.join(run.output.folder, file.path) for file in files):
        if url not in ours and storage.exists(url):
            raise UsageError(
                f"{storage.shown(url)} would be replaced; use it with --index-maps, or move it"
            )
    return mapped_order(maps, settings), files


def _block_tokens(run: Run, pair: OpenPair, stream: StreamTotals, settings: ReplaySettings) -> int:
    by_size = run.size_in_bytes(settings.block_size) // pair.corpus.dtype.itemsize
    shrink = max(1, stream.tokens // stream.used_tokens // _EPOCHS_PER_BLOCK)
    return max(1, min(by_size // shrink, -(-stream.used_tokens // run.workers)))
