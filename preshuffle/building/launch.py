"""All that happens before the pipeline runs: checks, the tokenizer, the list of tasks."""

import os
import uuid
from dataclasses import dataclass

import msgspec

from preshuffle import options, storage
from preshuffle.building import rerun
from preshuffle.building.claim import claim_output, scratch_folders, work_folder
from preshuffle.building.job import STORES_FOLDER, Job, size_in_bytes
from preshuffle.building.pretokenized import refuse_text_settings
from preshuffle.building.room import refuse_full_disk
from preshuffle.building.settings import BLOCK_GROUPS, Settings
from preshuffle.errors import UsageError
from preshuffle.filtering.filters import check_fields, prepare_filters
from preshuffle.formats.hashing import checksum
from preshuffle.formats.manifest import Manifest, TokenizerSpec
from preshuffle.planning.mixing import check_names
from preshuffle.reading.shards import Listing, Shard, find_shards
from preshuffle.running import progress, publish
from preshuffle.running.run import Run
from preshuffle.running.tasks import Task, plan_tasks
from preshuffle.tokenizing.resolve import resolve_tokenizer

# Raise this when the same input and settings would give other blocks, indexes or receipts.
_STORE_VERSION = 1
BYTES_WORTH_A_PROCESS = 2**20


class Order(msgspec.Struct, frozen=True):
    """What a run is to read. It lies in a file, which keeps the job graph small."""

    tasks: list[Task]
    passed_over: list[str]

    @property
    def shards(self) -> list[Shard]:
        firsts = sorted((t for t in self.tasks if t.stripe == 0), key=lambda t: t.first_shard)
        return [shard for task in firsts for shard in task.shards]


def read_order(job: Run) -> Order:
    return msgspec.msgpack.decode(storage.read(_order_url(job)), type=Order)


def write_order(job: Run, order: Order) -> None:
    storage.write(_order_url(job), msgspec.msgpack.encode(order))


def _order_url(job: Run) -> str:
    return storage.join(job.scratch, "order")


@dataclass(frozen=True)
class Survey:
    """The input, the tokenizer and the filters that the settings name."""

    settings: Settings
    listing: Listing
    tokenizer: TokenizerSpec
    tokenizer_file: bytes
    filters: bytes

    def difference(self, old: Manifest) -> str | None:
        output, filters = storage.absolute(self.settings.output), checksum(self.filters)
        shards = self.listing.shards
        return rerun.difference(output, old, self.settings, self.tokenizer, filters, shards)

    def make_job(self, *, runs: str, local: bool, cores: int, replaces: str | None) -> Job:
        """Returns a job with a new scratch folder in `runs`, which holds what workers load."""
        settings, run_id = self.settings, uuid.uuid4().hex
        worth_starting = 1 + sum(s.size for s in self.listing.shards) // BYTES_WORTH_A_PROCESS
        store = _store_name(settings, self.tokenizer, self.filters)
        job = Job(
            settings=settings,
            tokenizer=self.tokenizer,
            filters_checksum=checksum(self.filters),
            output=storage.absolute(settings.output),
            run_id=run_id,
            store=storage.join(work_folder(settings), STORES_FOLDER, store),
            runs=runs,
            local=local,
            workers=settings.workers or min(cores, worth_starting),
            replaces=replaces,
            part_size=settings.part_size,
        )
        storage.write(job.tokenizer_url, self.tokenizer_file)
        storage.write(job.filters_url, self.filters)
        return job


def require_input(settings: Settings) -> None:
    if not settings.input:
        raise UsageError("--input is required: name a file, a folder, a glob or a URL")


def take_survey(settings: Settings) -> Survey:
    """Without `settings.input`, the documents are to come from the caller's own graph."""
    ours = scratch_folders(settings)
    listing = find_shards(settings, settings, exclude=ours) if settings.input else Listing([], [])
    if listing.shards and settings.source_field is None:
        check_names({shard.source for shard in listing.shards}, settings)
    refuse_text_settings(settings, listing.shards)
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
    # First, lest the files of a half-published dataset be taken for input.
    publish.resume(storage.absolute(settings.output))
    survey = take_survey(settings)
    claim = claim_output(settings, survey.difference, local=local)
    if isinstance(claim, Manifest):
        rerun.refuse_missing_texts(settings, claim)
        return claim
    job = survey.make_job(runs=claim.runs, local=local, cores=cores, replaces=claim.replaces)
    place_order(job, survey.listing)
    return job


def place_order(job: Job, listing: Listing) -> None:
    """Checks that there is room, and writes down the tasks of the tokenize step."""
    shards = listing.shards
    try:
        _clear_other_stores(job)
        refuse_full_disk(job, shards)
    except BaseException:
        publish.abandon(job)
        raise
    block_bytes = size_in_bytes(job.settings.block_size, job.local)
    tasks = plan_tasks(shards, job.workers, block_bytes, storage.sizes(job.store))
    write_order(job, Order(tasks, listing.passed_over))
    progress.report("tokenize", found=sum(task.size for task in tasks))


def _store_name(settings: Settings, tokenizer: TokenizerSpec, filters: bytes) -> str:
    """Names everything but the input that decides what a block holds."""
    tokens = [tokenizer.hash, tokenizer.prefix, tokenizer.suffix, tokenizer.parse_special]
    return checksum(
        msgspec.json.encode(
            [_STORE_VERSION, tokens, checksum(filters), options.values(settings, *BLOCK_GROUPS)]
        )
    )


def _clear_other_stores(job: Job) -> None:
    """Frees the disk of tokens that an interrupted run with other settings left in the output."""
    stores = os.path.dirname(job.store)
    if job.settings.work_dir is None and os.path.isdir(stores):
        for name in set(os.listdir(stores)) - {os.path.basename(job.store)}:
            storage.remove_tree(os.path.join(stores, name))
