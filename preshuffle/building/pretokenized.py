"""Takes the documents of .bin/.idx pairs into a build as they are."""

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle import options
from preshuffle.arrays import Keys, Tokens, offsets
from preshuffle.building.job import TokenJob
from preshuffle.building.schemas import INDEX
from preshuffle.building.settings import Settings
from preshuffle.errors import UsageError
from preshuffle.filtering.settings import FilterSettings
from preshuffle.formats.hashing import content_hashes
from preshuffle.messages import error_at
from preshuffle.reading.pairs import TokenRecords, is_pair_file
from preshuffle.reading.settings import LabelSettings, ReadSettings
from preshuffle.reading.shards import Shard
from preshuffle.running.counts import Counts

# Texts are hashed with seed 0, so that none has the hash of the ids that its bytes spell.
_SEED = 1


def refuse_text_settings(settings: Settings, shards: Sequence[Shard]) -> None:
    """Refuses what would silently pass the pairs by. How text is read may concern other shards."""
    pairs = [shard for shard in shards if is_pair_file(shard.url, settings)]
    if not pairs:
        return
    asked = [*options.options(FilterSettings), *options.options(LabelSettings)]
    asked += [
        each
        for each in options.options(ReadSettings)
        if each.name == "split_long_docs"
        or (len(pairs) == len(shards) and each.name not in ("max_record_size", "exclude"))
    ]
    flags = [each.flag for each in asked if getattr(settings, each.name) != each.default]
    for flag in ["--dedup near"] * settings.near + flags:
        raise UsageError(
            f"{flag} needs each document's text or fields, and {pairs[0].name} holds only "
            "token ids; leave it out, or build from the text"
        )


def refuse_pairs(read: ReadSettings, shards: Sequence[Shard]) -> None:
    for shard in shards:
        if is_pair_file(shard.url, read):
            raise UsageError(f"{shard.name} holds token ids, not text; read it with TokenizeShards")


def index_pair(
    job: TokenJob, shard: Shard, records: TokenRecords, counts: list[Counts]
) -> tuple[Tokens, pa.Table]:
    """Returns the tokens in the dataset's integer type, and an index row for every document.

    Adds to `counts`.
    """
    _check_ids(job, records, shard)
    _check_ends(job, records, shard)
    count = len(records.lengths)
    counts.append(Counts(records_read=count))
    high, low = _content_hashes(records)
    index = {
        "hash_high": high,
        "hash_low": low,
        "length": records.lengths,
        "file": pa.repeat(shard.name, count),
        "line": records.line + np.arange(count),
        "source": pa.repeat(shard.source, count),
        "id": pa.nulls(count, pa.string()),
        "dropped": pc.if_else(records.lengths == 0, "no_tokens", None),
        "detail": pa.nulls(count, pa.string()),
    }
    return records.tokens.astype(job.token_type), pa.table(index, schema=INDEX)


def _check_ids(job: TokenJob, records: TokenRecords, shard: Shard) -> None:
    tokens, highest = records.tokens, job.tokenizer.highest_id
    if tokens.min(initial=0) < 0 or int(tokens.max(initial=0)) > highest:
        at = int(np.argmin(tokens) if tokens.min() < 0 else np.argmax(tokens))
        document = int(np.searchsorted(offsets(records.lengths), at, side="right")) - 1
        problem = (
            f"id {tokens[at]:,} is not among those of {job.tokenizer.name}, 0 to {highest:,}; set "
            "--tokenizer to the one that made the pair"
        )
        raise error_at(shard.name, records.line + document, problem, unit="document")


def _check_ends(job: TokenJob, records: TokenRecords, shard: Shard) -> None:
    """Nothing is added to a pair, so a token that was asked for by name must be there."""
    bounds, full = offsets(records.lengths), records.lengths > 0
    for flag, name, ids, places in [
        ("--bos", job.settings.bos, job.tokenizer.prefix[:1], bounds[:-1]),
        ("--eos", job.settings.eos, job.tokenizer.suffix[-1:], bounds[1:] - 1),
    ]:
        if name and ids and full.any() and ids[0] not in records.tokens[places[full]]:
            problem = f"has no {name} and gets none; tokenize it with {flag}, or pass {flag} none"
            raise error_at(shard.name, records.line, problem, unit="document")


def _content_hashes(records: TokenRecords) -> Keys:
    """Returns the halves of each document's XXH3-128, over its ids as little-endian uint32."""
    data = records.tokens.astype("<u4").view(np.uint8).data
    bounds = itertools.pairwise((4 * offsets(records.lengths)).tolist())
    return content_hashes((data[start:end] for start, end in bounds), _SEED)
