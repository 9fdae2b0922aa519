"""Sizes up a build from a sample of its input."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import zstandard

from preshuffle import _storage
from preshuffle._arrays import Tokens
from preshuffle._errors import DataError
from preshuffle._reading.shards import Shard
from preshuffle._terminal import amount
from preshuffle._work.job import Job
from preshuffle._work.lots import Lot, open_shard

_PROBES = 16
_PROBE_BYTES = 2**20
# No ordinary text gives more bytes of tokens than this for a stored byte.
_MOST_TOKEN_BYTES_PER_BYTE = 50
# A sample can be off. "Cannot fit" means: not even if the corpus is this much smaller.
_DOUBT = 0.75


@dataclass(frozen=True)
class Estimate:
    sampled_bytes: int
    documents: int
    tokens: int
    # Stored bytes for each token, in a block and in a chunk.
    token_bytes: int
    chunk_bytes: float
    sample: Tokens

    @property
    def scratch(self) -> int:
        """The blocks, and the same tokens on their way to their rows."""
        return 2 * self.tokens * self.token_bytes


def estimate(job: Job, shards: Sequence[Shard]) -> Estimate:
    """Tokenizes the input that follows evenly spaced points, and scales up by stored bytes.

    A point inside a shard stands for the start of that shard, which is all that can be read fast.
    """
    sizes = np.array([shard.size or 1 for shard in shards])
    points = np.arange(_PROBES) * sizes.sum() // _PROBES
    firsts = np.searchsorted(np.cumsum(sizes), points, side="right")
    documents = tokens = 0.0
    sampled, samples = 0, []
    chosen, weights = np.unique(firsts, return_counts=True)
    # Between chosen shards lies a stretch of input. One probe stands for each stretch.
    for first, end, weight in zip(chosen, [*chosen[1:], len(shards)], weights, strict=True):
        stored, kept, sample = _probe(job, shards[first:end], _PROBE_BYTES * min(weight, 4))
        scale = max(1.0, sum(shard.size for shard in shards[first:end]) / max(stored, 1))
        documents, tokens = documents + kept * scale, tokens + len(sample) * scale
        sampled += stored
        samples.append(sample)
    whole = np.concatenate(samples)
    packed = len(zstandard.compress(whole.tobytes(), 1))
    return Estimate(
        sampled, round(documents), round(tokens), whole.itemsize, packed / max(len(whole), 1), whole
    )


def _probe(job: Job, shards: Sequence[Shard], enough: int) -> tuple[int, int, Tokens]:
    """Returns the stored bytes read, and the count and tokens of the documents kept."""
    lot, stored = Lot(job), 0
    for shard in shards:
        reader = open_shard(job, shard)
        for piece in reader:
            lot.add(piece.parse(), shard.name, shard.source)
            if stored + reader.bytes_read >= enough or lot.size >= 8 * enough:
                break
        stored += reader.bytes_read
        if stored >= enough or lot.size >= 8 * enough:
            break
    tokens, index = lot.encode()
    return stored, index["dropped"].null_count, tokens


def refuse_full_disk(job: Job, shards: Sequence[Shard]) -> None:
    """Raises DataError if the scratch files or the dataset clearly cannot fit on a local disk."""
    places = {"scratch": job.scratch, "store": job.store, "output": job.output}
    disks = {name: _existing(url) for name, url in places.items() if _storage.is_local(url)}
    free = {folder: shutil.disk_usage(folder).free for folder in disks.values()}
    most = 2 * _MOST_TOKEN_BYTES_PER_BYTE * sum(shard.size for shard in shards)
    if all(most < space for space in free.values()):
        return
    found = estimate(job, shards)
    stored = sum(_storage.sizes(job.store).values())
    blocks = max(0, found.scratch // 2 - stored)
    # The tokens in transit are gone by the time that the chunks are written.
    for needs in [
        {"store": blocks, "scratch": found.scratch // 2},
        {"store": blocks, "output": int(found.tokens * found.chunk_bytes)},
    ]:
        for folder in free:
            device = os.stat(folder).st_dev
            need = sum(
                n for at, n in needs.items() if at in disks and os.stat(disks[at]).st_dev == device
            )
            if _DOUBT * need > free[folder]:
                raise DataError(
                    f"this build needs about {amount(need, 'B')} on the disk of {folder}, which "
                    f"has {amount(free[folder], 'B')} free; set --work-dir or --output to a "
                    "larger disk"
                )


def _existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path
