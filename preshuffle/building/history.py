"""Works out how much of each text the ancestors have used, from their provenance."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle import storage
from preshuffle.arrays import Ints, column, conform, from_bytes, run_starts, to_bytes, with_columns
from preshuffle.building import schemas
from preshuffle.building.blocks import BlockList, Totals
from preshuffle.building.job import Job
from preshuffle.formats.hashing import checksum, sealed
from preshuffle.formats.layout import DOCUMENTS_FOLDER, SKETCHES_FOLDER
from preshuffle.formats.manifest import OutputFile
from preshuffle.formats.metadata import from_json, to_json
from preshuffle.formats.provenance import open_table
from preshuffle.formats.stages import Stage
from preshuffle.planning.drawing import HELD_OUT, PASS
from preshuffle.running.exchange import Keyed, Sender
from preshuffle.running.run import read_checked

_ANCESTOR_KEYS = 2**32


class Table(msgspec.Struct, frozen=True, kw_only=True):
    """A file of an ancestor's provenance. Its rows go to `keys` groups, by their document."""

    root: str
    file: OutputFile
    ancestor: int
    keys: int
    # The ancestor's batches from `stop` on come after the fork.
    stop: int
    stride: int
    # The most tokens of one document that its rows can hold.
    longest: int
    sender: Sender


class History(msgspec.Struct, frozen=True):
    """A scratch file of texts that one ancestor has used, for the partitions of their hashes."""

    url: str
    checksum: str
    sender: Sender
    totals: Totals

    def read(self) -> pa.Table:
        return from_bytes(read_checked(self.url, self.checksum))


class EarlierSketches(msgspec.Struct, frozen=True):
    """A file of an ancestor's sketches, for the partitions of their hashes."""

    table: Table
    totals: Totals

    @property
    def sender(self) -> Sender:
        return self.table.sender

    def read(self) -> pa.Table:
        parquet = open_table(self.table.root, self.table.file)
        rows = pa.concat_tables(map(parquet.group, range(parquet.num_row_groups)))
        return with_columns(rows, ancestor=np.full(len(rows), self.table.ancestor, np.int16))


def write_tables(job: Job, ancestors: list[Stage]) -> None:
    """Lists the files that the graph will read."""
    found = []
    for number, stage in enumerate(ancestors):
        manifest, layout = stage.manifest, stage.layout
        spans = {c.spans_path for c in layout.chunks() if c.batches.start in stage.batches}
        packing, records = manifest.settings.get("packing"), manifest.accounts.documents.listed
        # A document has a row, and at most one more for each file that holds a span of it.
        drawn = sum(source.documents * (source.passes + 1) for source in manifest.sources.values())
        facts: dict[str, Any] = {
            "root": stage.root,
            "ancestor": number,
            "keys": job.partitions(records + min(records * len(spans), int(drawn) + layout.rows)),
            "stop": stage.batches.stop,
            "stride": manifest.stride,
            "longest": layout.row_length if packing == "truncate" else 2**62,
        }
        wanted = [f for f in manifest.files if f.path in spans or _lists_documents(f)]
        wanted += manifest.files_in(SKETCHES_FOLDER) if job.settings.near else []
        found += [{"file": file, **facts} for file in wanted]
    tables = [Table(**each, sender=Sender(n, len(found))) for n, each in enumerate(found)]
    storage.write(_tables_url(job), *sealed(to_json(tables)))


def _lists_documents(file: OutputFile) -> bool:
    return file.path.startswith(f"{DOCUMENTS_FOLDER}/")


def _lists_sketches(file: OutputFile) -> bool:
    return file.path.startswith(f"{SKETCHES_FOLDER}/")


def _tables_url(job: Job) -> str:
    return storage.join(job.scratch, "ancestors")


def list_tables(job: Job, _: bytes) -> list[Table]:
    return [table for table in _read_tables(job) if not _lists_sketches(table.file)]


def list_sketches(job: Job, listed: BlockList) -> list[EarlierSketches]:
    tables = (table for table in _read_tables(job) if _lists_sketches(table.file))
    return [EarlierSketches(table, listed.totals) for table in tables]


def _read_tables(job: Job) -> list[Table]:
    return from_json(read_checked(_tables_url(job)), list[Table])


def route_table(job: Job, table: Table) -> Iterator[Any]:
    """Brings each of an ancestor's documents together with the tokens that its rows took of it."""
    parquet = open_table(table.root, table.file)
    groups = range(parquet.num_row_groups)
    if _lists_documents(table.file):
        names = ["document", "hash_high", "hash_low", "tokens", "split"]
        parts = [_kept_documents(parquet.group(n, names), table) for n in groups]
    else:
        names = ["batch_idx", "position", "length", "document"]
        parts = [_covered(parquet.group(n, names), table) for n in groups]
    if len(rows := pa.concat_tables([schemas.USES.empty_table(), *parts])):
        rows = _by_document(rows)
        keys = table.ancestor * _ANCESTOR_KEYS + column(rows, "document") % table.keys
        yield Keyed(rows, keys, table.sender)


def _kept_documents(documents: pa.Table, table: Table) -> pa.Table:
    kept = documents.filter(pc.is_valid(documents["split"]))
    nothing = np.zeros(len(kept), np.int64)
    length = np.minimum(column(kept, "tokens"), table.longest)
    held_out = pc.equal(kept["split"], "validation")
    return conform(
        schemas.USES, kept, length=length, held_out=held_out, spans=nothing, covered=nothing
    )


def _covered(spans: pa.Table, table: Table) -> pa.Table:
    """A token that two rows share counts in the second."""
    spans = spans.filter(column(spans, "batch_idx") < table.stop)
    covered = np.clip(table.stride - column(spans, "position"), 0, column(spans, "length"))
    blanks = dict.fromkeys(["hash_high", "hash_low", "length"], np.zeros(len(spans), np.int64))
    others = {"held_out": np.zeros(len(spans), bool), "spans": np.ones(len(spans), np.int64)}
    return _by_document(conform(schemas.USES, spans, covered=covered, **blanks, **others))


def _by_document(uses: pa.Table) -> pa.Table:
    """Adds up each document's rows. At most one of them has more than blanks and counts."""
    order = np.argsort(column(uses, "document"), kind="stable")
    starts = run_starts(column(uses, "document")[order])[:-1]
    sums = {
        name: (np.add if name in ("spans", "covered") else np.maximum).reduceat(
            column(uses, name)[order], starts
        )
        for name in uses.column_names
    }
    return pa.table(sums, schema=schemas.USES)


def weigh_texts(job: Job, key: int, uses: pa.Table, listed: BlockList) -> Iterator[History]:
    """Stores how much of each text was seen. Of copies, the most seen speaks for all."""
    uses = _by_document(uses)
    uses = uses.filter(column(uses, "held_out") | (column(uses, "spans") > 0))
    if not len(uses):
        return
    seen = np.maximum(-(-PASS * column(uses, "covered") // column(uses, "length")), 1)
    seen[column(uses, "held_out")] = HELD_OUT
    ancestor, number = divmod(key, _ANCESTOR_KEYS)
    texts = conform(schemas.HISTORY, uses, seen=seen, ancestor=np.full(len(uses), ancestor))
    data, url = to_bytes(_most_seen(texts)), storage.join(job.scratch, "history", str(key))
    storage.write(url, data)
    yield History(
        url, checksum(data), Sender(number, job.partitions(job.history_rows)), listed.totals
    )


def _most_seen(history: pa.Table) -> pa.Table:
    """Returns a row for each text and ancestor, sorted by those."""
    keys = [column(history, name) for name in ("seen", "ancestor", "hash_low", "hash_high")]
    order = np.lexsort(keys)
    return history.take(order[run_starts(*(each[order] for each in keys[1:]))[1:] - 1])


def look_up(index: pa.Table, history: pa.Table) -> Ints:
    """Returns `seen` for each record: the sum over the ancestors, or HELD_OUT."""
    if not len(index):
        return np.zeros(0, np.int64)
    history = _most_seen(history)
    high, low = (
        np.concatenate([column(history, name), column(index, name)])
        for name in ("hash_high", "hash_low")
    )
    order = np.lexsort([low, high])
    bounds = run_starts(high[order], low[order])
    seen = np.concatenate([column(history, "seen"), np.zeros(len(index), np.int64)])[order]
    held_out = np.minimum.reduceat(seen, bounds[:-1]) == HELD_OUT
    found = np.empty_like(seen)
    totals = np.where(held_out, HELD_OUT, np.add.reduceat(seen, bounds[:-1]))
    found[order] = np.repeat(totals, np.diff(bounds))
    return found[len(history) :]
