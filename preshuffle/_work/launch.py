"""All that happens before the pipeline runs: checks, the tokenizer, the list of tasks."""

import os
import tempfile
import uuid

import msgspec

from preshuffle import _options, _storage
from preshuffle._errors import UsageError
from preshuffle._filtering.filters import prepare_filters
from preshuffle._format.hashing import checksum
from preshuffle._format.layout import SCRATCH_FOLDER
from preshuffle._format.manifest import Manifest, find_manifest
from preshuffle._reading.shards import Shard, find_shards
from preshuffle._tokenizing.resolve import resolve_tokenizer
from preshuffle._tokenizing.spec import TokenizerSpec
from preshuffle._work import progress, publish, rerun
from preshuffle._work.estimate import refuse_full_disk
from preshuffle._work.job import RUNS_FOLDER, STORES_FOLDER, Job, size_in_bytes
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


def launch(settings: Settings, *, local: bool, cores: int) -> Job | Manifest:
    """Returns a job that is ready to run, or the manifest if the output is what was asked for.

    `local` says that all workers run on this machine, `cores` how many can run at once. The caller
    holds `rerun.lock_output`. Without `settings.input`, the documents come from the caller's graph.
    """
    output = _storage.absolute(settings.output)
    work = _storage.absolute(settings.work_dir or _storage.join(output, SCRATCH_FOLDER))
    listing = find_shards(settings, settings, exclude=[output, work]) if settings.input else None
    shards = listing.shards if listing else []
    publish.resume(output)
    old = find_manifest(output)
    rerun.refuse_foreign_files(output, old)
    tokenizer, tokenizer_file = resolve_tokenizer(settings, settings.tokenizer_engine)
    filters = prepare_filters(settings)
    if old is not None and not settings.overwrite:
        reason = rerun.difference(output, old, settings, tokenizer, checksum(filters), shards)
        if reason is None:
            return old
        raise UsageError(f"{settings.output} {reason}; pass --overwrite to replace it")
    run_id = uuid.uuid4().hex
    # Tables are parked on this machine's disk even when the token store is in a bucket.
    runs = _storage.join(work, RUNS_FOLDER, checksum(os.fsencode(output)))
    if local and not _storage.is_local(work):
        runs = tempfile.mkdtemp(prefix="preshuffle-")
    worth_starting = 1 + sum(shard.size for shard in shards) // _BYTES_WORTH_A_PROCESS
    job = Job(
        settings=settings,
        tokenizer=tokenizer,
        filters_checksum=checksum(filters),
        output=output,
        run_id=run_id,
        store=_storage.join(work, STORES_FOLDER, _store_name(settings, tokenizer, filters)),
        scratch=_storage.join(runs, run_id),
        local=local,
        workers=settings.workers or min(cores, worth_starting),
        replaces=old.build_id if old else None,
    )
    if _storage.is_local(output):
        _clear_earlier_runs(job)
    block_bytes = size_in_bytes(settings.block_size, job.local)
    tasks = plan_tasks(shards, job.workers, block_bytes, _storage.sizes(job.store))
    _storage.write(job.tokenizer_url, tokenizer_file)
    _storage.write(job.filters_url, filters)
    refuse_full_disk(job, shards)
    order = Order(tasks, list(listing.passed_over) if listing else [])
    _storage.write(_order_url(job), msgspec.msgpack.encode(order))
    progress.report("tokenize", found=sum(task.size for task in tasks))
    return job


def _store_name(settings: Settings, tokenizer: TokenizerSpec, filters: bytes) -> str:
    """Names everything but the input that decides what a block holds."""
    tokens = [tokenizer.hash, tokenizer.prefix, tokenizer.suffix, tokenizer.parse_special]
    return checksum(
        msgspec.json.encode(
            [_STORE_VERSION, tokens, checksum(filters), _options.values(settings, *BLOCK_GROUPS)]
        )
    )


def _clear_earlier_runs(job: Job) -> None:
    """Frees the disk of all that an interrupted run left and this one cannot use."""
    _storage.remove_tree(os.path.dirname(job.scratch))
    _storage.remove_tree(os.path.dirname(job.staging))
    stores = os.path.dirname(job.store)
    if job.settings.work_dir is None and os.path.isdir(stores):
        for name in set(os.listdir(stores)) - {os.path.basename(job.store)}:
            _storage.remove_tree(os.path.join(stores, name))
