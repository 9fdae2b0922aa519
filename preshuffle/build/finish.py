"""The last step of a build: settles the accounts, draws up the manifest and publishes."""

import math
import platform
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from preshuffle import storage
from preshuffle.build.counts import Counts, add_up, shown
from preshuffle.build.gathering import check_blocks
from preshuffle.build.job import Assembly, Job
from preshuffle.build.plan.plan import Plan
from preshuffle.build.plan.schedule import Schedule
from preshuffle.build.plan.settings import RecipeSettings
from preshuffle.build.reports import Report, joined
from preshuffle.build.settings import recorded_settings
from preshuffle.build.stages.takedowns import stage_takedowns
from preshuffle.build.tasks import read_tasks, shard_checksums
from preshuffle.dataset.journal import Journal
from preshuffle.dataset.layout import TOKENIZER_CONFIG, TOKENIZER_FOLDER, Layout, Split
from preshuffle.dataset.manifest import (
    FILTERS_VERSION,
    Accounts,
    InputFile,
    Manifest,
    SourceSummary,
    SplitSummary,
    TokenAccounts,
    require_balance,
)
from preshuffle.engine.datasets import replacement, stage, staged
from preshuffle.engine.references import resolved
from preshuffle.engine.workspace import Workspace
from preshuffle.reading.shards import Shard
from preshuffle.storage.hashing import add_hashes
from preshuffle.storage.metadata import versions
from preshuffle.tokenizing.saving import tokenizer_config
from preshuffle.tokenizing.stored import StoredTokenizer

_LIBRARIES = (
    "preshuffle apache-beam gigatoken numpy pyarrow tokenizers tokie transformers zstandard"
)


def finish(job: Job, reports: Iterable[Report], schedule: Schedule, plan: Plan) -> Journal:
    """Takes the reports of all earlier steps, and stages the manifest."""
    check_blocks(plan.cached_blocks)
    report, workspace, tokenizer = joined(reports), job.workspace, job.tokenizing.tokenizer
    own_steps = not all(each.block.in_store for each in report.blocks)
    counts = add_up([report.counts, shown(_own_changes(report))]) if own_steps else report.counts
    packed = sum(map(Counter, report.packed), Counter[int]())
    epochs = {
        layout: [p.first_uid for p in plan.streams if p.stream.split == split and p.written]
        if split == "train"
        else [0]
        for split, layout in plan.layouts.items()
    }
    tasks, checksums = read_tasks(workspace), shard_checksums(workspace, report.shards)
    # A pipeline of the user's own need not read the input that the settings name.
    unread = [shard.name for number, shard in enumerate(tasks.shards) if number not in checksums]
    takedowns = stage_takedowns(workspace, resolved(job.takedowns)) if job.takedowns else []
    return stage_dataset(
        job.assembly,
        joined([report, stage_tokenizer(workspace, tokenizer, job.chat), Report(files=takedowns)]),
        epochs,
        [
            describe_input(shard, checksums[n])
            for n, shard in enumerate(tasks.shards)
            if n in checksums
        ],
        accounts=Accounts(
            documents=counts.documents, tokens=_count_tokens(job.settings, counts, packed, plan)
        ),
        sources=_summarize_sources(job, schedule, packed, _targets(report, "train")),
        settings=recorded_settings(job.settings, tasks.shards, job.templates),
        own_steps=own_steps,
        losses=counts.losses,
        quantiles={
            name: [edge if math.isfinite(edge) else None for edge in edges]
            for name, edges in sorted(schedule.edges.items())
        },
        stage=job.stage,
        source_uids={
            p.stream.source: (p.first_uid, p.first_uid + p.written)
            for p in plan.streams
            if p.stream.source is not None and p.written
        },
        tokenizer=tokenizer.spec,
        filters_checksum=job.reading.filters_checksum,
        filter_checksums=job.reading.filter_checksums,
        record_hashes=schedule.has_record_hashes,
        filters_version=FILTERS_VERSION,
        evaluation=job.reading.evaluation,
        records_reused=counts.records_reused,
        passed_over=[*tasks.passed_over, *unread],
    )


def _own_changes(report: Report) -> Counts:
    """Counts the rows that a user's steps removed or added, on balance, before tokenizing."""
    records = sum(each.block.records for each in report.blocks)
    gain = records - report.counts.records_read - report.counts.split_off
    return Counts(split_off=max(gain, 0), dropped={"removed": max(-gain, 0)})


def stage_tokenizer(
    workspace: Workspace, stored: StoredTokenizer, chat: Mapping[str, Any] = {}
) -> Report:
    spec = stored.spec
    with stage(workspace, path := f"{TOKENIZER_FOLDER}/{spec.file}") as tokenizer:
        tokenizer.write(data := storage.read(stored.url))
    with stage(workspace, TOKENIZER_CONFIG) as config:
        config.write(tokenizer_config(spec, data, chat))
    return Report(files=[staged(path, tokenizer), staged(TOKENIZER_CONFIG, config)])


def stage_dataset(
    assembly: Assembly,
    report: Report,
    epochs: dict[Layout, list[int]],
    inputs: Iterable[InputFile],
    source_uids: dict[str, tuple[int, int]] | None = None,
    **fields: Any,
) -> Journal:
    """Stages the manifest of the chunks and files in `report`, with its other `fields`.

    `epochs` has the first uid of each epoch of each split. `source_uids` are those of the
    validation split.
    """
    require_balance(fields["accounts"])
    workspace, chunks = assembly.workspace, report.chunks
    splits = {
        layout.split: SplitSummary(
            layout=layout,
            batches=layout.batches,
            tokens=sum(each.tokens for each in chunks if each.split == layout.split),
            content_hash=add_hashes(c.content_hash for c in chunks if c.split == layout.split),
            epoch_first_batches=[layout.batch_of(uid) for uid in first_uids],
            source_uids=source_uids if source_uids and layout.split == "validation" else {},
            targets=_targets(report, layout.split).total() if layout.marked else None,
        )
        for layout, first_uids in epochs.items()
    }
    manifest = Manifest(
        build_id=workspace.run_id,
        content_hash=splits["train"].content_hash,
        splits=splits,
        libraries={"python": platform.python_version(), **versions(_LIBRARIES.split())},
        files=sorted(report.files, key=lambda file: file.path),
        inputs=list(inputs),
        checksum_required=True,
        **fields,
    )
    manifest = msgspec.structs.replace(manifest, format_version=manifest.lowest_version)
    return replacement(workspace, manifest, assembly.replaces)


def _targets(report: Report, split: Split) -> Counter[int]:
    total = Counter[int]()
    for chunk in report.chunks:
        total.update(chunk.targets if chunk.split == split else {})
    return total


def _count_tokens(
    settings: RecipeSettings, counts: Counts, packed: Counter[int], plan: Plan
) -> TokenAccounts:
    """What was written is counted in the chunks; every other figure comes from an earlier step."""
    shared = settings.row_length - settings.stride
    streams = [placed for placed in plan.streams if placed.written]
    if settings.packing == "concat":
        used = sum(placed.written * settings.stride + shared for placed in streams)
    else:
        used = packed.total()
        used += sum(p.stream.tokens for p in streams if p.stream.split == "validation")
    return TokenAccounts(
        tokens_in=counts.tokens_in,
        repeated=plan.whole_tokens - counts.tokens_in,
        overlap=sum((placed.written - 1) * shared for placed in streams),
        written=counts.tokens_written,
        left_over=sum(placed.stream.tokens for placed in plan.streams) - used,
        cut_off=plan.whole_tokens - plan.tokens,
    )


def _summarize_sources(
    job: Job, schedule: Schedule, written: Counter[int], targets: Counter[int]
) -> dict[str, SourceSummary]:
    settings = job.settings
    quotas = sum(draw.quota for draw in schedule.draws.values())
    new_share, total = settings.stride / settings.row_length, written.total()
    weights = {} if settings.cap_passes else settings.weights
    return {
        name: SourceSummary(
            documents=int(draw.buckets.distinct_documents.sum()),
            tokens=draw.buckets.distinct,
            written=written[number],
            asked_share=float(weights.get(name, draw.quota / quotas)),
            achieved_share=written[number] / total,
            passes=round(written[number] * new_share / draw.buckets.distinct, 4),
            earlier_passes=draw.earlier_passes,
            seen_before=draw.seen_before,
            targets=targets[number] if job.tokenizing.marked else None,
        )
        for number, (name, draw) in enumerate(schedule.draws.items())
    }


def describe_input(shard: Shard, checksum: str) -> InputFile:
    return InputFile(
        name=shard.name,
        url=storage.shown(shard.url),
        size=shard.size,
        version=shard.version,
        source=shard.source,
        checksum=checksum,
    )
