"""What the steps of `tokenize` know, and all that happens before they run."""

import re
from dataclasses import dataclass, replace

import msgspec

from preshuffle import options, storage
from preshuffle.building.claim import Claim, claim_output, scratch_folders
from preshuffle.building.job import Job
from preshuffle.building.launch import Survey, place_order
from preshuffle.building.settings import Settings
from preshuffle.errors import UsageError
from preshuffle.filtering.filters import check_fields, prepare_filters
from preshuffle.formats.hashing import checksum
from preshuffle.formats.megatron import strip_suffix
from preshuffle.interop.tokenize.segments import VOCABULARY_FILES, Vocabulary, library_versions
from preshuffle.interop.tokenize.settings import SegmentSettings, TokenizeSettings
from preshuffle.reading.shards import Listing, Shard, find_shards
from preshuffle.running.handover import hidden_folder, refuse_existing
from preshuffle.tokenizing.resolve import resolve_tokenizer

_EXTENSIONS = re.compile(
    r"(\.(jsonl?|ndjson|parquet|pq|csv|tsv|txt|text))?(\.(zstd?|gz|gzip|bz2|xz))?$", re.IGNORECASE
)


@dataclass(frozen=True, kw_only=True)
class PairJob(Job):
    """A job whose blocks become pairs. Its `output` is the hidden folder beside them."""

    pairs: TokenizeSettings
    prefix: str


def output_prefix(settings: TokenizeSettings) -> str:
    if not settings.output_prefix:
        raise UsageError("--output-prefix is required: say where to write")
    return strip_suffix(storage.absolute(settings.output_prefix))


def pair_prefixes(settings: TokenizeSettings, prefix: str, shards: list[Shard]) -> dict[str, str]:
    """Returns the prefix of the pair that each shard's documents go to, by the shard's name."""
    if not settings.per_shard:
        return {shard.name: prefix for shard in shards}
    key = "_".join(settings.json_keys or settings.text_field).replace("/", "_")
    level = "sentence" if settings.split_sentences else "document"
    owners: dict[str, str] = {}
    for shard in shards:
        stem = _EXTENSIONS.sub("", shard.name).replace("/", "_")
        pair = f"{prefix}_{stem}_{key}_{level}"
        if owners.setdefault(pair, shard.name) != shard.name:
            raise UsageError(
                f"{owners[pair]} and {shard.name} would both be written to {pair}; rename one"
            )
    return {name: pair for pair, name in owners.items()}


def vocabulary_folder(prefix: str) -> str:
    return f"{prefix}_tokenizer"


def launch_pairs(settings: TokenizeSettings, *, local: bool, cores: int) -> PairJob:
    """Returns a job that is ready to run. The caller holds `handover.claim`."""
    prefix = output_prefix(settings)
    hidden = hidden_folder(prefix)
    step = settings.for_tokenize_step(hidden)
    versions = library_versions(settings)
    listing = _find_texts(step, prefix)
    pairs = dict.fromkeys(pair_prefixes(settings, prefix, listing.shards).values())
    targets = [pair + suffix for pair in pairs for suffix in (".bin", ".idx")]
    if settings.cn_whole_word_segment:
        targets += [storage.join(vocabulary_folder(prefix), name) for name in VOCABULARY_FILES]
    refuse_existing(targets, settings.overwrite)
    tokenizer, data = resolve_tokenizer(step, step.tokenizer_engine)
    if settings.cn_whole_word_segment:
        highest_id = Vocabulary(tokenizer, data).highest_id
        tokenizer = msgspec.structs.replace(tokenizer, highest_id=highest_id)
    filters = prepare_filters(step)
    check_fields(step, step, listing.shards)
    survey = Survey(step, listing, tokenizer, data, filters)
    claim = claim_output(step, lambda _: "holds a dataset", local=local)
    assert isinstance(claim, Claim)
    made = survey.make_job(runs=claim.runs, local=local, cores=cores, replaces=None)
    store = made.store
    if not settings.takes_text_as_it_is:
        segmenting = [versions, options.values(settings, SegmentSettings)]
        store += "-" + checksum(msgspec.json.encode(segmenting))
    job = PairJob(**vars(replace(made, store=store)), pairs=settings, prefix=prefix)
    place_order(job, listing)
    return job


def _find_texts(step: Settings, prefix: str) -> Listing:
    """Lists the input without any pairs, such as those of an earlier run, that lie among it."""
    ours = [step.output, vocabulary_folder(prefix), *scratch_folders(step)]
    listing = find_shards(step, step, exclude=ours)
    pairs = {shard.name for shard in listing.shards if strip_suffix(shard.url) != shard.url}
    texts = [shard for shard in listing.shards if shard.name not in pairs]
    if not texts:
        raise UsageError(f"{min(pairs)} is already tokenized; `preshuffle merge` joins such pairs")
    return Listing(texts, sorted({*listing.passed_over, *pairs}))
