"""The last step: draws up the manifest, publishes the dataset and clears the scratch files."""

import importlib.metadata
import platform
from collections.abc import Iterable

from preshuffle import _options, _storage
from preshuffle._errors import DataError
from preshuffle._format.hashing import add_hashes, checksum
from preshuffle._format.layout import TOKENIZER_FOLDER
from preshuffle._format.manifest import (
    Accounts,
    DocumentAccounts,
    InputFile,
    Manifest,
    OutputFile,
    SplitSummary,
    TokenAccounts,
)
from preshuffle._planning.plan import Plan
from preshuffle._work import publish
from preshuffle._work.arrange import Schedule
from preshuffle._work.job import Job
from preshuffle._work.launch import read_order
from preshuffle._work.settings import DATA_GROUPS
from preshuffle._work.tokenize import Tokenized
from preshuffle._work.write import WrittenChunk

_LIBRARIES = (
    "preshuffle apache-beam gigatoken numpy pyarrow tokenizers tokie transformers zstandard"
)


def finish(
    job: Job,
    chunks: Iterable[WrittenChunk],
    tasks: Iterable[Tokenized],
    schedule: Schedule,
    plan: Plan,
) -> str:
    if not publish.resume(job.output, job.run_id):
        publish.publish(job, _draw_up(job, list(chunks), list(tasks), schedule, plan))
    publish.clear_scratch(job.output, job.runs)
    return job.output


def _draw_up(
    job: Job, chunks: list[WrittenChunk], tasks: list[Tokenized], schedule: Schedule, plan: Plan
) -> Manifest:
    train = SplitSummary(
        layout=plan.layout,
        batches=plan.layout.batches,
        tokens=sum(chunk.tokens for chunk in chunks),
        content_hash=add_hashes(chunk.content_hash for chunk in chunks),
        epoch_first_batches=[0],
    )
    accounts = Accounts(
        documents=DocumentAccounts(
            records_read=sum(task.receipt.records_read for task in tasks),
            split_off=sum(task.receipt.split_off for task in tasks),
            kept=schedule.selection.kept,
            dropped=schedule.selection.dropped,
            repaired=sum(task.receipt.repaired for task in tasks),
        ),
        tokens=_token_accounts(job, schedule, plan, train.tokens),
    )
    if problems := accounts.imbalances():
        raise DataError(f"{problems[0]}; nothing was published")
    listing = read_order(job)
    checksums = {
        task.first_shard + position: digest
        for task in tasks
        for position, digest in enumerate(task.receipt.shard_checksums)
    }
    return Manifest(
        build_id=job.run_id,
        content_hash=train.content_hash,
        splits={"train": train},
        accounts=accounts,
        settings=_options.values(job.settings, *DATA_GROUPS),
        tokenizer=job.tokenizer,
        filters_checksum=job.filters_checksum,
        libraries=_library_versions(),
        files=sorted(
            [*(chunk.file for chunk in chunks), _stage_tokenizer(job)], key=lambda f: f.path
        ),
        inputs=[
            InputFile(
                name=s.name,
                url=s.url,
                size=s.size,
                version=s.version,
                source=s.source,
                checksum=checksums[n],
            )
            for n, s in enumerate(listing.shards)
        ],
        passed_over=listing.passed_over,
    )


def _token_accounts(job: Job, schedule: Schedule, plan: Plan, written: int) -> TokenAccounts:
    stride, rows = job.settings.seq_length, plan.layout.rows
    overlap = plan.layout.row_length - stride
    return TokenAccounts(
        tokens_in=schedule.selection.tokens,
        repeated=0,
        overlap=(rows - 1) * overlap,
        written=written,
        left_over=plan.tokens - rows * stride - overlap,
        cut_off=0,
    )


def _stage_tokenizer(job: Job) -> OutputFile:
    data = _storage.read(job.tokenizer_url)
    path = f"{TOKENIZER_FOLDER}/{job.tokenizer.file}"
    _storage.write(_storage.join(job.staging, path), data)
    return OutputFile(path=path, size=len(data), checksum=checksum(data))


def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        for found in importlib.metadata.distributions(name=name):
            versions.setdefault(name, found.version)
    return versions
