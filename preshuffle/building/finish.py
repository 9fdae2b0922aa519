"""The last step: draws up the manifest, publishes the dataset and clears the scratch files."""

import importlib.metadata
import platform
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from preshuffle import options, storage
from preshuffle.building import accounts
from preshuffle.building.arrange import Fates, Packed
from preshuffle.building.job import DatasetRun, Job
from preshuffle.building.launch import Order, read_order
from preshuffle.building.settings import DATA_GROUPS
from preshuffle.building.tokenize import Tokenized
from preshuffle.building.write import WrittenChunk
from preshuffle.formats.hashing import add_hashes
from preshuffle.formats.layout import TOKENIZER_FOLDER, Split
from preshuffle.formats.manifest import InputFile, Manifest, SplitSummary
from preshuffle.planning.plan import Plan
from preshuffle.planning.schedule import Schedule
from preshuffle.running import publish
from preshuffle.running.staging import stage_bytes

T = TypeVar("T")
_LIBRARIES = (
    "preshuffle apache-beam gigatoken numpy pyarrow tokenizers tokie transformers zstandard"
)


def finish(job: Job, reports: Iterable[Any], schedule: Schedule, plan: Plan) -> str:
    """Takes the reports of all earlier steps, mixed together, and returns the dataset's URL."""
    return conclude(job, lambda: _draw_up(job, list(reports), schedule, plan))


def conclude(job: DatasetRun, draw_up: Callable[[], Manifest]) -> str:
    """Publishes the dataset, unless an earlier attempt has, and returns its URL."""
    if not publish.resume(job.output, job.run_id):
        publish.publish(job, draw_up())
    publish.clear_scratch(job.output, job.runs)
    return job.output


def _only(kind: type[T], reports: Sequence[Any]) -> list[T]:
    return [report for report in reports if isinstance(report, kind)]


def _draw_up(job: Job, reports: Sequence[Any], schedule: Schedule, plan: Plan) -> Manifest:
    tasks, fates = _only(Tokenized, reports), _only(Fates, reports)
    packed, chunks = _only(Packed, reports), _only(WrittenChunk, reports)
    splits = {split: _summarize_split(split, chunks, plan) for split in plan.layouts}
    receipts, written = [task.receipt for task in tasks], sum(chunk.tokens for chunk in chunks)
    tokenizer = f"{TOKENIZER_FOLDER}/{job.tokenizer.file}"
    files = [
        *(file for chunk in chunks for file in chunk.files),
        *(each.file for each in fates),
        stage_bytes(job, tokenizer, storage.read(job.tokenizer_url)),
    ]
    order = read_order(job)
    return Manifest(
        build_id=job.run_id,
        content_hash=splits["train"].content_hash,
        splits=splits,
        accounts=accounts.balance(job.settings, receipts, fates, packed, plan, written),
        sources=accounts.summarize_sources(job.settings, schedule, packed),
        settings=options.values(job.settings, *DATA_GROUPS),
        tokenizer=job.tokenizer,
        filters_checksum=job.filters_checksum,
        libraries=library_versions(),
        files=sorted(files, key=lambda file: file.path),
        inputs=_inputs(order, tasks),
        passed_over=order.passed_over,
    )


def _summarize_split(split: Split, chunks: Sequence[WrittenChunk], plan: Plan) -> SplitSummary:
    layout = plan.layouts[split]
    chunks = [chunk for chunk in chunks if chunk.split == split]
    streams = [each for each in plan.streams if each.stream.split == split and each.written]
    return SplitSummary(
        layout=layout,
        batches=layout.batches,
        tokens=sum(chunk.tokens for chunk in chunks),
        content_hash=add_hashes(chunk.content_hash for chunk in chunks),
        epoch_first_batches=[each.first_uid // layout.batch_size for each in streams],
    )


def _inputs(order: Order, tasks: Sequence[Tokenized]) -> list[InputFile]:
    checksums = {
        task.first_shard + position: digest
        for task in tasks
        for position, digest in enumerate(task.receipt.shard_checksums)
    }
    return [
        InputFile(
            name=shard.name,
            url=storage.shown(shard.url),
            size=shard.size,
            version=shard.version,
            source=shard.source,
            checksum=checksums[number],
        )
        for number, shard in enumerate(order.shards)
    ]


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        for found in importlib.metadata.distributions(name=name):
            versions.setdefault(name, found.version)
    return versions
