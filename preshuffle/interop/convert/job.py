"""What the steps of `convert` know, and all that happens before they run."""

import dataclasses
import os
import tempfile
import uuid

import msgspec

from preshuffle import storage
from preshuffle.building.job import RUNS_FOLDER, size_in_bytes
from preshuffle.building.launch import BYTES_WORTH_A_PROCESS, Order, write_order
from preshuffle.errors import UsageError
from preshuffle.filtering.filters import check_fields, prepare_filters
from preshuffle.formats.layout import SCRATCH_FOLDER
from preshuffle.formats.megatron import strip_suffix
from preshuffle.interop.convert.settings import ConvertSettings
from preshuffle.reading import names
from preshuffle.reading.shards import Listing, Shard, find_shards
from preshuffle.running import progress
from preshuffle.running.handover import hidden_folder, refuse_existing
from preshuffle.running.run import Run
from preshuffle.running.tasks import plan_tasks


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvertJob(Run):
    settings: ConvertSettings
    # The merged file, or the folder of the unmerged ones.
    output: str

    @property
    def hidden(self) -> str:
        return hidden_folder(self.output)

    @property
    def filters_url(self) -> str:
        return storage.join(self.scratch, "filters")

    @property
    def block_bytes(self) -> int:
        return size_in_bytes(self.settings.block_size, self.local)

    def target(self, shard_name: str) -> str:
        """Returns the URL of the file that a shard's documents go to."""
        if not self.settings.no_merge:
            return self.output
        return storage.join(self.output, f"{shard_name}.jsonl{self.settings.compression}")


def output_url(settings: ConvertSettings) -> str:
    if not settings.output:
        raise UsageError("--output is required: say where to write")
    url = storage.absolute(settings.output)
    if settings.no_merge:
        return url.removesuffix(settings.compression).removesuffix(".jsonl")
    if settings.output.endswith("/"):
        example = f"{settings.output}corpus.jsonl"
        raise UsageError(f"--output names a file, such as {example}, unless you pass --no-merge")
    stem = url.removesuffix(settings.compression).removesuffix(".jsonl")
    return f"{stem}.jsonl{settings.compression}"


def reading(settings: ConvertSettings, shard: Shard) -> ConvertSettings:
    """A file whose name gives no format, such as wiki_00, is plain text."""
    if names.known_format(shard.url, settings):
        return settings
    return dataclasses.replace(settings, input_format="text")


def launch_conversion(settings: ConvertSettings, *, local: bool, cores: int) -> ConvertJob:
    """Returns a job that is ready to run. The caller holds `handover.claim`."""
    output = output_url(settings)
    listing = _find_inputs(settings, output)
    size = sum(shard.size for shard in listing.shards)
    job = ConvertJob(
        settings=settings,
        output=output,
        run_id=uuid.uuid4().hex,
        runs=storage.join(hidden_folder(output), SCRATCH_FOLDER, RUNS_FOLDER),
        local=local,
        workers=settings.workers or min(cores, 1 + size // BYTES_WORTH_A_PROCESS),
    )
    if settings.no_merge and os.path.isfile(output):
        raise UsageError(f"--no-merge writes to the folder {output}, which is a file; name another")
    refuse_existing(dict.fromkeys(job.target(s.name) for s in listing.shards), settings.overwrite)
    filters = prepare_filters(settings)
    check_fields(
        settings, settings, [s for s in listing.shards if reading(settings, s) is settings]
    )
    if storage.is_local(output):
        # With the lock held, these can only be left from an interrupted run.
        storage.remove_tree(job.runs)
    elif local:
        job = dataclasses.replace(job, runs=tempfile.mkdtemp(prefix="preshuffle-"))
    storage.write(job.filters_url, filters)
    tasks = plan_tasks(listing.shards, job.workers, job.block_bytes, [])
    write_order(job, Order(tasks, listing.passed_over))
    progress.report("read", found=sum(task.size for task in tasks))
    return job


def _find_inputs(settings: ConvertSettings, output: str) -> Listing:
    """Lists the input without .bin/.idx pairs, or what an earlier run wrote among it."""
    anything = dataclasses.replace(settings, input_format="text")
    listing = find_shards(settings, anything, exclude=[hidden_folder(output)])
    if settings.no_merge:
        # An earlier output is named after a shard, from whatever folder was common then.
        folder, suffix = _identity(output) + "/", f".jsonl{settings.compression}"
        ends = {end for s in listing.shards for end in _ends(s.name + suffix)}
        ours = {
            shard.name
            for shard in listing.shards
            if (path := _identity(shard.url)).startswith(folder)
            and path.removeprefix(folder) in ends
        }
    else:
        ours = {shard.name for shard in listing.shards if _identity(shard.url) == _identity(output)}
    pairs = {shard.name for shard in listing.shards if strip_suffix(shard.url) != shard.url}
    if len(pairs) == len(listing.shards):
        raise UsageError(f"{min(pairs)} holds tokens, not text; check --input")
    shards = [
        shard for shard in listing.shards if shard.name not in ours and shard.name not in pairs
    ]
    named = {_identity(storage.absolute(given)) for given in settings.input}
    if not shards or (_identity(output) in named and not settings.no_merge):
        raise UsageError(f"{min(ours)} is both input and output; choose another --output")
    if ours and not (settings.no_merge or settings.overwrite):
        raise UsageError(
            f"{min(ours)} exists and lies among the input; --overwrite would replace it unread, "
            "so choose another --output if it holds documents of its own"
        )
    return msgspec.structs.replace(
        listing, shards=shards, passed_over=sorted({*listing.passed_over, *ours, *pairs})
    )


def _ends(path: str) -> list[str]:
    """Returns a/b/c, b/c and c for a/b/c."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _identity(url: str) -> str:
    return os.path.realpath(url) if storage.is_local(url) else url
