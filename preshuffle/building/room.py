"""Refuses a build that cannot fit on the local disk, before it starts."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence

from preshuffle import storage
from preshuffle.building.estimate import forecast, take_sample
from preshuffle.building.job import Job
from preshuffle.errors import DataError
from preshuffle.messages import amount
from preshuffle.reading.shards import Shard

# No ordinary text gives more bytes of tokens than this for a stored byte.
_MOST_TOKEN_BYTES_PER_BYTE = 50
# A sample can be off. "Cannot fit" means: not even if the corpus is this much smaller.
_DOUBT = 0.75


def refuse_full_disk(job: Job, shards: Sequence[Shard]) -> None:
    """Raises DataError if the scratch files or the dataset clearly cannot fit on a local disk."""
    places = {
        url: _existing(url) for url in (job.scratch, job.store, job.output) if storage.is_local(url)
    }
    devices = {url: os.stat(folder).st_dev for url, folder in places.items()}
    free = {url: shutil.disk_usage(folder).free for url, folder in places.items()}
    most = 2 * _MOST_TOKEN_BYTES_PER_BYTE * sum(shard.size for shard in shards)
    if all(most <= space for space in free.values()):
        return
    sample = take_sample(job, shards)
    rows = forecast(sample, job).row_bytes
    blocks = max(0, sample.store_bytes - sum(storage.sizes(job.store).values()))
    # The tokens in transit are gone by the time that the chunks are written.
    for later, size in [(job.scratch, rows), (job.output, int(rows * sample.compression))]:
        needs = Counter[int | None]({devices.get(job.store): blocks})
        needs[devices.get(later)] += size
        for url, device in devices.items():
            if _DOUBT * needs[device] > free[url]:
                raise DataError(
                    f"this build needs about {amount(needs[device], 'B')} on the disk of "
                    f"{places[url]}, which has {amount(free[url], 'B')} free; set --work-dir or "
                    "--output to a larger disk"
                )


def _existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path
