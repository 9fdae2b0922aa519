"""All that happens before the pipeline runs: checks, the tokenizer, the list of tasks."""

import os
import tempfile
import uuid
from dataclasses import dataclass

import msgspec

from preshuffle import _options, _storage
from preshuffle._errors import UsageError
from preshuffle._filtering.filters import check_fields, prepare_filters
from preshuffle._format.hashing import checksum
from preshuffle._format.layout import SCRATCH_FOLDER
from preshuffle._format.manifest import Manifest, find_manifest
from preshuffle._reading.shards import Listing, Shard, find_shards
from preshuffle._tokenizing.resolve import resolve_tokenizer
from preshuffle._tokenizing.spec import TokenizerSpec
from preshuffle._work import progress, publish, rerun
from preshuffle._work.estimate import refuse_full_disk
from preshuffle._work.job import RUNS_FOLDER, STORES_FOLDER, Job, size_in_bytes, staging_folder
from preshuffle._work.settings import BLOCK_GROUPS, Settings
from preshuffle._work.tasks import Task, plan_tasks

# Raise this when the same input and settings would give other blocks, indexes or receipts.
_STORE_VERSION = 1
_BYTES_WORTH_A_PROCESS = 2**20


class Order(msgspec.Struct, frozen=True):
    """What a run is to read. It lies in a file, which keeps the job graph small."""

    tasks: list[Task]
    passed_over: list[str]

    @property
    def shards(self) -> list[Shard]:
        firsts = sorted((t for t in self.tasks if t.stripe == 0), key=lambda t: t.first_shard)
        return [shard for task in firsts for shard in task.shards]


def read_order(job: Job) -> Order:
    return msgspec.msgpack.decode(_storage.read(_order_url(job)), type=Order)


def _order_url(job: Job) -> str:
    return _storage.join(job.scratch, "order")


@dataclass(frozen=True)
class Survey:
    """The input, the tokenizer and the filters that the settings name."""

    settings: Settings
    listing: Listing
    tokenizer: TokenizerSpec
    tokenizer_file: bytes
    filters: bytes

    def make_job(self, *, runs: str, local: bool, cores: int, replaces: str | None) -> Job:
        """Returns a job with a new scratch folder in `runs`, which holds what workers load."""
        settings, run_id = self.settings, uuid.uuid4().hex
        worth_starting = 1 + sum(s.size for s in self.listing.shards) // _BYTES_WORTH_A_PROCESS
        store = _store_name(settings, self.tokenizer, self.filters)
        job = Job(
            settings=settings,
            tokenizer=self.tokenizer,
            filters_checksum=checksum(self.filters),
            output=_storage.absolute(settings.output),
            run_id=run_id,
            store=_storage.join(_work_folder(settings), STORES_FOLDER, store),
            runs=runs,
            local=local,
            workers=settings.workers or min(cores, worth_starting),
            replaces=replaces,
        )
        _storage.write(job.tokenizer_url, self.tokenizer_file)
        _storage.write(job.filters_url, self.filters)
        return job


def require_input(settings: Settings) -> None:
    if not settings.input:
        raise UsageError("--input is required: name a file, a folder, a glob or a URL")


def take_survey(settings: Settings) -> Survey:
    """Without `settings.input`, the documents are to come from the caller's own graph."""
    ours = [_storage.absolute(settings.output), _work_folder(settings)] if settings.output else []
    listing = find_shards(settings, settings, exclude=ours) if settings.input else Listing([], [])
    truncates = settings.packing == "truncate"
    tokenizer, tokenizer_file = resolve_tokenizer(
        settings, settings.tokenizer_engine, own_special_tokens=truncates
    )
    if truncates and settings.row_length <= len(tokenizer.prefix + tokenizer.suffix):
        raise UsageError(f"--seq-length {settings.seq_length} holds only special tokens; raise it")
    filters = prepare_filters(settings)
    check_fields(settings, settings, listing.shards)
    return Survey(settings, listing, tokenizer, tokenizer_file, filters)


def launch(settings: Settings, *, local: bool, cores: int) -> Job | Manifest:
    """Returns a job that is ready to run, or the manifest if the output is what was asked for.

    `local` says that all workers run on this machine, `cores` how many can run at once. The caller
    holds `rerun.lock_output`.
    """
    output, work = _storage.absolute(settings.output), _work_folder(settings)
    survey = take_survey(settings)
    shards = survey.listing.shards
    publish.resume(output)
    old = find_manifest(output)
    rerun.refuse_foreign_files(output, old)
    runs = _storage.join(work, RUNS_FOLDER, checksum(os.fsencode(output)))
    if old is not None and not settings.overwrite:
        filters = checksum(survey.filters)
        if reason := rerun.difference(output, old, settings, survey.tokenizer, filters, shards):
            raise UsageError(f"{settings.output} {reason}; pass --overwrite to replace it")
        rerun.refuse_missing_texts(settings, old)
        if _storage.is_local(output):
            publish.clear_scratch(output, runs)
        return old
    for folder in {output, work if settings.work_dir else output}:
        _storage.check_writable(folder)
    if _storage.is_local(output):
        # With the lock held, these can only be left from an interrupted run.
        _storage.remove_tree(runs)
        _storage.remove_tree(os.path.dirname(staging_folder(output, "any")))
    if local and not _storage.is_local(work):
        # Tables are parked on this machine's disk even when the token store is in a bucket.
        runs = tempfile.mkdtemp(prefix="preshuffle-")
    job = survey.make_job(
        runs=runs, local=local, cores=cores, replaces=old.build_id if old else None
    )
    try:
        _clear_other_stores(job)
        refuse_full_disk(job, shards)
    except BaseException:
        publish.abandon(job)
        raise
    block_bytes = size_in_bytes(settings.block_size, job.local)
    tasks = plan_tasks(shards, job.workers, block_bytes, _storage.sizes(job.store))
    order = Order(tasks, survey.listing.passed_over)
    _storage.write(_order_url(job), msgspec.msgpack.encode(order))
    progress.report("tokenize", found=sum(task.size for task in tasks))
    return job


def _work_folder(settings: Settings) -> str:
    return _storage.absolute(settings.work_dir or _storage.join(settings.output, SCRATCH_FOLDER))


def _store_name(settings: Settings, tokenizer: TokenizerSpec, filters: bytes) -> str:
    """Names everything but the input that decides what a block holds."""
    tokens = [tokenizer.hash, tokenizer.prefix, tokenizer.suffix, tokenizer.parse_special]
    return checksum(
        msgspec.json.encode(
            [_STORE_VERSION, tokens, checksum(filters), _options.values(settings, *BLOCK_GROUPS)]
        )
    )


def _clear_other_stores(job: Job) -> None:
    """Frees the disk of tokens that an interrupted run with other settings left in the output."""
    stores = os.path.dirname(job.store)
    if job.settings.work_dir is None and os.path.isdir(stores):
        for name in set(os.listdir(stores)) - {os.path.basename(job.store)}:
            _storage.remove_tree(os.path.join(stores, name))
