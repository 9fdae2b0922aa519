"""The steps that find near duplicates, between numbering the copies of a text and selecting.

Each distinct text stays in its *home*, the partition of its hash, whose state lies in scratch
files. A round takes four exchanges:

1. Homes propose heads for each bucket.
2. Buckets choose their heads, and ask the heads' homes to offer them to the homes that need them.
3. Homes compare. A text that is similar to a head above it *waits*; any other is kept.
4. Homes hear which heads wait. A text that is similar to a kept head is dropped, and the others
   that wait go into the next round.

Sketches travel only for heads, once to each home. A key is a round's number and a partition's.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle import storage
from preshuffle.arrays import (
    Ints,
    Keys,
    as_lists,
    column,
    conform,
    from_bytes,
    padded,
    run_starts,
    to_bytes,
    with_columns,
)
from preshuffle.building import schemas, select
from preshuffle.building.blocks import BlockList
from preshuffle.building.history import look_up
from preshuffle.building.job import TokenJob
from preshuffle.formats import order
from preshuffle.formats.documents import is_kept
from preshuffle.formats.hashing import sealed
from preshuffle.formats.sketches import Sketches
from preshuffle.planning import matching, selection
from preshuffle.planning.bands import BANDS, buckets_of
from preshuffle.running.exchange import Keyed, Sender
from preshuffle.running.run import read_checked

_ROUND_KEYS = 2**32
# Without a preference, and about what one adds.
_ENTRY_BYTES, _PREFERENCE_BYTES = 20, 24


def gather_texts(job: TokenJob, home: int, rows: pa.Table) -> Iterator[int]:
    """Stores a home's records, and those of its texts that take part. Yields its first key."""
    index, history, earlier = select.number_copies(job, rows)
    own = selection.select(index, job.selection, job.special_tokens)
    taking_part = is_kept(own) & (column(own, "words") > 0)
    texts, chosen = padded(schemas.TEXTS, own), np.flatnonzero(taking_part)
    if len(history):
        texts = texts.take(chosen)
        earlier = earlier.filter(look_up(earlier, history) != 0).sort_by("ancestor")
        earlier = with_columns(earlier, duplicate_stage=earlier["ancestor"])
        earlier = earlier.filter(pc.is_null(_rows_in(earlier, texts)))
        earlier = earlier.filter(pc.equal(_rows_in(earlier, earlier), np.arange(len(earlier))))
        texts = pa.concat_tables([texts, padded(schemas.TEXTS, earlier)])
        used, chosen = look_up(texts, history) != 0, np.arange(len(texts))
        texts = with_columns(
            texts, preference=pc.if_else(used, matching.ABOVE_ALL, texts["preference"])
        )
    # The sketches are most of the bytes, and are copied only once.
    texts = texts.take(chosen[matching.by_rank(texts.drop_columns("sketch").take(chosen))])
    buckets = buckets_of(Sketches.of(texts), job.selection.dedup_threshold)
    lists = pa.FixedSizeListArray.from_arrays(buckets.ravel(), BANDS)
    _store(job, "index", home, index)
    _store(job, "texts", home, texts.append_column("own_buckets", lists))
    yield home


def propose_heads(job: TokenJob, key: int, listed: BlockList) -> Iterator[Keyed]:
    if not len(texts := _load(job, "texts", key)):
        return
    rows, buckets = matching.possible_heads(_buckets(texts))
    prefers = bool(job.selection.dedup_prefer or getattr(job.settings, "after", None))
    entries = texts.select(["hash_high", "words", *["preference"] * prefers]).take(rows)
    homes = select.hash_partitions(job, listed.totals)
    records = listed.totals.records + select.earlier_texts(job)
    count = job.partitions(records, records * BANDS * (_ENTRY_BYTES + _PREFERENCE_BYTES * prefers))
    entries = with_columns(entries, bucket=buckets)
    yield _send(entries, key, order.ranges(buckets, count), homes)


def choose_heads(job: TokenJob, key: int, entries: pa.Table, listed: BlockList) -> Iterator[Keyed]:
    entries, count = matching.shared_buckets(entries), select.hash_partitions(job, listed.totals)
    homes = order.ranges(column(entries, "hash_high"), count)
    heads, asking = matching.needed_heads(column(entries, "bucket"), homes)
    requests = conform(schemas.REQUESTS, entries.take(heads), home=asking)
    yield _send(requests, key, homes[heads], count)


def offer_heads(job: TokenJob, key: int, requests: pa.Table, listed: BlockList) -> Iterator[Keyed]:
    """Also tells this home's next step who was offered what, in rows that have no buckets."""
    texts, count = _load(job, "texts", key), select.hash_partitions(job, listed.totals)
    buckets, hashes, homes = (column(requests, name) for name in schemas.REQUESTS.names)
    by_home = np.lexsort([buckets, hashes, homes])
    starts = run_starts(homes[by_home], hashes[by_home])
    asked = requests.take(by_home[starts[:-1]]).drop_columns("bucket")
    rows = pc.index_in(asked["hash_high"], texts["hash_high"]).to_numpy()
    homes = column(asked, "home").astype(np.int64)
    for first in range(0, len(asked), 2**14):
        some, bounds = slice(first, first + 2**14), starts[first : first + 2**14 + 1]
        lists = as_lists(buckets[by_home[bounds[0] : bounds[-1]]], np.diff(bounds))
        offers = conform(schemas.OFFERS, texts.take(rows[some]), buckets=lists, home=homes[some])
        yield _send(offers, key, homes[some], count)
    yield _send(padded(schemas.OFFERS, asked), key, np.full(len(asked), key % _ROUND_KEYS), count)


def compare_texts(job: TokenJob, key: int, offers: pa.Table, listed: BlockList) -> Iterator[Keyed]:
    """Names the texts that wait, to this home and to each that was offered one."""
    texts, is_head = _load(job, "texts", key), pc.is_valid(offers["buckets"])
    heads, offered = offers.filter(is_head), offers.filter(pc.invert(is_head))
    _store(job, "heads", key, heads := heads.take(matching.by_rank(heads)))
    texts = texts[pc.sum(pc.equal(texts["preference"], matching.ABOVE_ALL), min_count=0).as_py() :]
    found = matching.match(texts, _buckets(texts), heads, job.selection.dedup_threshold)
    waiting = texts["hash_high"].filter(found.heads >= 0)
    told = offered.select(["hash_high", "home"]).filter(pc.is_in(offered["hash_high"], waiting))
    told = told.sort_by([("home", "ascending"), ("hash_high", "ascending")])
    hashes = np.append(waiting.to_numpy(), column(told, "hash_high"))
    homes = np.append(np.full(len(waiting), key % _ROUND_KEYS), column(told, "home"))
    yield _send(
        pa.table({"hash_high": hashes}), key, homes, select.hash_partitions(job, listed.totals)
    )


def drop_texts(job: TokenJob, key: int, waiting: pa.Table) -> Iterator[int]:
    """Stores the matches with heads that are kept. Yields the home's key for the next round."""
    texts, heads = _load(job, "texts", key), _load(job, "heads", key)
    texts = texts.filter(pc.is_in(texts["hash_high"], waiting["hash_high"]))
    heads = heads.filter(pc.invert(pc.is_in(heads["hash_high"], waiting["hash_high"])))
    found = matching.match(texts, _buckets(texts), heads, job.selection.dedup_threshold)
    dropped = found.heads >= 0
    kept = heads.select(["document", "duplicate_stage"]).take(found.heads[dropped])
    matches = conform(
        schemas.MATCHES,
        texts.select(["hash_high", "hash_low"]).filter(dropped),
        duplicate_of=kept["document"],
        duplicate_stage=kept["duplicate_stage"],
        similarity=found.similarity[dropped],
    )
    _store(job, "matches", key + _ROUND_KEYS, matches)
    _store(job, "texts", key + _ROUND_KEYS, texts.filter(~dropped))
    yield key + _ROUND_KEYS


def by_home(key: int) -> tuple[int, int]:
    return key % _ROUND_KEYS, key


def select_matched(job: TokenJob, of_home: tuple[int, Iterable[int]]) -> Iterator[Any]:
    """Takes all of a home's keys. Tells each record what became of its text, and selects."""
    home, keys = of_home[0], sorted(of_home[1])
    if not len(index := _load(job, "index", home)):
        return
    found = [_load(job, "matches", key) for key in keys[1:]]
    matches = pa.concat_tables([schemas.MATCHES.empty_table(), *found])
    near = matches.take(_rows_in(index, matches))
    firsts = index.select(["hash_high", "hash_low", "document"])
    firsts = firsts.filter(is_kept(index) & (column(index, "copy") == 0))
    original = firsts["document"].take(_rows_in(index, firsts))
    ended = keys[-1] // _ROUND_KEYS == matching.ROUNDS
    undecided = _load(job, "texts", keys[-1]) if ended else matches[:0]
    index = with_columns(
        index,
        matched=pc.is_valid(near["similarity"]),
        undecided=pc.is_valid(_rows_in(index, undecided)),
        duplicate_of=pc.coalesce(near["duplicate_of"], original),
        duplicate_stage=near["duplicate_stage"],
        similarity=near["similarity"].fill_null(1.0),
    )
    yield from select.select_numbered(job, home, index)


def _buckets(texts: pa.Table) -> Keys:
    buckets: Keys = pc.list_flatten(texts["own_buckets"]).to_numpy().reshape(-1, BANDS)
    return buckets


def _rows_in(table: pa.Table, other: pa.Table) -> pa.Array:
    """Returns, for each row, the first of `other` with the same text, or null."""
    ours, theirs = (
        pa.array(np.column_stack([column(each, "hash_high"), column(each, "hash_low")]).ravel())
        for each in (table, other)
    )
    kind = pa.binary(16)
    return pc.index_in(
        *(pa.Array.from_buffers(kind, len(each) // 2, each.buffers()) for each in (ours, theirs))
    )


def _send(table: pa.Table, key: int, partitions: Ints, senders: int) -> Keyed:
    number = key % _ROUND_KEYS
    return Keyed(table, key - number + partitions, Sender(number, senders))


def _store(job: TokenJob, name: str, key: int, table: pa.Table) -> None:
    storage.write(_url(job, name, key), *sealed(to_bytes(table.combine_chunks())))


def _load(job: TokenJob, name: str, key: int) -> pa.Table:
    return from_bytes(read_checked(_url(job, name, key)))


def _url(job: TokenJob, name: str, key: int) -> str:
    return storage.join(job.scratch, "near", f"{name}-{key}")
