"""What every step of a replay knows, and all that happens before they run."""

import dataclasses
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from preshuffle import options, storage
from preshuffle.building import rerun
from preshuffle.building.claim import claim_output
from preshuffle.building.job import DatasetRun, size_in_bytes
from preshuffle.errors import UsageError
from preshuffle.formats.manifest import Manifest, OutputFile, find_manifest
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
from preshuffle.reading.shards import Shard
from preshuffle.running import progress, publish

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

    @property
    def inputs(self) -> tuple[Shard, ...]:
        return (*self.corpus.slices, *self.other_inputs)


def launch_replay(settings: ReplaySettings, *, local: bool, cores: int) -> Replay | Manifest:
    """Returns a replay that is ready to run, or the manifest if the output is what was asked for.

    The caller holds `rerun.lock_output`.
    """
    pair, output = open_pair(settings.input), storage.absolute(settings.output)
    given = find_maps(settings.index_maps, pair.name, settings) if settings.index_maps else None
    others = (pair.index_file, *(describe(array.url) for array in given or ()))
    inputs = (*pair.corpus.slices, *others)
    claim = claim_output(settings, lambda old: _difference(old, settings, inputs), local=local)
    if isinstance(claim, Manifest):
        return claim
    asked = (settings.steps or 0) * settings.batch_size * settings.row_length
    worth_starting = 1 + max(asked, pair.arrays.token_count) // _TOKENS_WORTH_A_PROCESS
    run = DatasetRun(
        run_id=uuid.uuid4().hex,
        runs=claim.runs,
        local=local,
        workers=settings.workers or min(cores, worth_starting),
        output=output,
        replaces=claim.replaces,
        part_size=settings.part_size,
    )
    try:
        order, maps = _order(run, pair, given, settings)
        stream = lay_out(run, order, pair.arrays, settings)
    except BaseException:
        publish.abandon(run)
        raise
    progress.report("plan", found=stream.partitions)
    return Replay(
        **dataclasses.asdict(run),
        settings=settings,
        corpus=pair.corpus,
        other_inputs=others,
        maps=tuple(maps),
        stream=stream,
        block_tokens=_block_tokens(run, pair, stream, settings),
    )


def recorded(settings: ReplaySettings) -> dict[str, Any]:
    """Returns the settings that can change the rows."""
    values = options.values(settings, TrainingSettings)
    if settings.preshuffled:
        del values["seed"]
    elif not settings.index_maps:
        values["samples"] = settings.samples_asked
    return values


def _difference(old: Manifest, settings: ReplaySettings, inputs: Sequence[Shard]) -> str | None:
    if "preshuffled" not in old.settings:
        return "holds a dataset that is no replay"
    for name, value in recorded(settings).items():
        if (was := old.settings.get(name, value)) != value:
            return f"was built with --{name.replace('_', '-')} {was}, not {value}"
    return rerun.files_difference(storage.absolute(settings.output), old, inputs)


def _order(
    run: DatasetRun, pair: OpenPair, given: Maps | None, settings: ReplaySettings
) -> tuple[StreamOrder, list[OutputFile]]:
    """Returns the order, and the maps that are to be files of the dataset."""
    if settings.preshuffled:
        return stored_order(pair.arrays, settings), []
    old = find_manifest(run.output)
    ours = {storage.join(run.output, file.path): file for file in old.files} if old else {}
    if given:
        check_maps(given, pair.arrays, settings.seq_length)
        # Maps of the dataset that is being replaced would otherwise be deleted with it.
        return mapped_order(given, settings), [ours[m.url] for m in given if m.url in ours]
    maps, files = compute_maps(run, pair.name, pair.arrays, settings)
    for url in (storage.join(run.output, file.path) for file in files):
        if url not in ours and storage.exists(url):
            raise UsageError(
                f"{storage.shown(url)} would be replaced; use it with --index-maps, or move it"
            )
    return mapped_order(maps, settings), files


def _block_tokens(
    run: DatasetRun, pair: OpenPair, stream: StreamTotals, settings: ReplaySettings
) -> int:
    by_size = size_in_bytes(settings.block_size, run.local) // pair.corpus.dtype.itemsize
    shrink = max(1, stream.tokens // stream.used_tokens // _EPOCHS_PER_BLOCK)
    return max(1, min(by_size // shrink, -(-stream.used_tokens // run.workers)))
