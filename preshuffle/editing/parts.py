"""The step that copies a part's batches, and encodes anew those with a row that changes."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from preshuffle import storage
from preshuffle.arrays import Ints, Tokens, column, offsets, to_bytes
from preshuffle.building.assemble import EncodedPart
from preshuffle.editing.holding import Lookout
from preshuffle.editing.launch import EditJob
from preshuffle.editing.removing import Plan, base_parts, part_numbers, spans_of
from preshuffle.editing.rows import Piece, insert, length_of
from preshuffle.formats.encoder import encode_batch
from preshuffle.formats.hashing import ChecksumWriter, add_hashes, negated, rows_hash
from preshuffle.formats.layout import Layout, Split, token_type
from preshuffle.formats.provenance import SPANS_SCHEMA
from preshuffle.formats.stages import Stretch
from preshuffle.loading.dataset import stretch_reader
from preshuffle.loading.reader import RowReader
from preshuffle.loading.rows import Rows
from preshuffle.running.references import resolved
from preshuffle.running.run import Progress
from preshuffle.tokenizing.decoder import load_decoder

_TOKENS_TO_LOOK_AT = 2**26


@dataclass
class Changes:
    """What was done to rows.

    `placed` has the position of the copy in each uid and the tokens that it displaced, which
    `displaced` counts by document. `held` are the insertions whose text the base has.
    """

    rows: int = 0
    placed: dict[int, tuple[int, int]] = field(default_factory=dict)
    displaced: Counter[int] = field(default_factory=Counter)
    placeholders: Counter[int] = field(default_factory=Counter)
    held: set[int] = field(default_factory=set)

    def add(self, other: "Changes") -> None:
        self.rows += other.rows
        self.placed |= other.placed
        self.displaced.update(other.displaced)
        self.placeholders.update(other.placeholders)
        self.held |= other.held


def list_parts(job: EditJob, _: Plan) -> list[int]:
    return list(part_numbers(job))


@functools.lru_cache(maxsize=2)
def _reader(job: EditJob, split: Split) -> RowReader:
    base = job.request.base
    layout = base.manifest.splits[split].layout
    return stretch_reader(Stretch(base, layout, layout.numbers))


@functools.lru_cache(maxsize=1)
def _lookout(job: EditJob) -> Lookout:
    spec, texts = job.tokenizer, [each.text for each in job.request.insertions]
    return Lookout(texts, len(spec.prefix), len(spec.suffix), load_decoder(spec, job.tokenizer_url))


def list_earlier(job: EditJob, _: bytes) -> list[tuple[int, range]]:
    """Divides the batches of the stages before the base, which a model has seen too."""
    found = []
    for number, stage in enumerate(job.request.earlier):
        size = max(1, _TOKENS_TO_LOOK_AT // (stage.layout.batch_size * stage.layout.row_length))
        found += [(number, stage.batches[n:][:size]) for n in range(0, len(stage.batches), size)]
    return found


def look_at_earlier(job: EditJob, part: tuple[int, range]) -> Iterator[Changes]:
    stage = job.request.earlier[part[0]]
    reader = stretch_reader(Stretch(stage, stage.layout, stage.batches))
    yield Changes(held={n for batch in part[1] for n in _lookout(job).held(reader.batch(batch))})


def edit_part(job: EditJob, part: int, plan: Plan) -> Iterator[Any]:
    """The part's `content_hash` is what the edit adds to that of the base."""
    parts = base_parts(job)
    layout, batches = parts.batches(part)
    spans, reader = spans_of(job, layout, batches), _reader(job, layout.split)
    editor = _Editor(job, plan, part, layout, spans)
    encoded, groups, hashes = [], [], list[str]()
    for batch in batches:
        touched = editor.touched(layout.uids(range(batch, batch + 1)))
        if job.request.insertions:
            editor.changes.held |= _lookout(job).held(reader.batch(batch))
        if len(touched):
            rows = editor.edit(reader.batch(batch), layout.uid_of(batch), touched, hashes)
            data, group = encode_batch(layout, batch, rows.tokens, rows.lengths)
        else:
            data, group = reader.encoded(batch)
        encoded.append(data)
        groups.append(group)
    with storage.open_write(url := storage.join(job.scratch, "encoded", str(part))) as file:
        writer = ChecksumWriter(file)
        writer.write(new_spans := to_bytes(editor.new_spans()))
        for data in encoded:
            writer.write(data)
    yield from (Progress("assemble", done=len(groups)), editor.changes)
    yield EncodedPart(
        url=url,
        checksum=writer.checksum,
        chunk=parts.chunk_of(part),
        spans_size=len(new_spans),
        groups=groups,
        tokens=sum(group.columns[-1].values for group in groups),
        content_hash=add_hashes(hashes),
    )


class _Editor:
    """Changes the rows of one part, and keeps their spans."""

    def __init__(
        self, job: EditJob, plan: Plan, part: int, layout: Layout, spans: pa.Table
    ) -> None:
        self._job, self._plan, self._layout, self._spans = job, plan, layout, spans
        self._fills = resolved(plan.fills.get(part, {}))
        self._uids = uids = column(spans, "uid")
        copies = job.request.copies if layout.split == "train" else job.request.copies[:0]
        copies = copies[slice(*copies[:, 0].searchsorted([uids[0], uids[-1] + 1]))]
        self._copies = {uid: number for uid, number, _ in copies.tolist()}
        gone = np.isin(column(spans, "document"), list(plan.matches.gone))
        self._touched = np.union1d(uids[gone], copies[:, 0])
        self._new: list[tuple[Any, ...]] = []
        self.changes = Changes(rows=len(self._touched))

    def touched(self, uids: range) -> Ints:
        return self._touched[slice(*self._touched.searchsorted([uids.start, uids.stop]))]

    def edit(self, old: Rows, first_uid: int, uids: Ints, hashes: list[str]) -> Rows:
        """Returns a batch with these rows changed, and adds the change of its hash to `hashes`."""
        starts, lengths, runs, copied = offsets(old.lengths), old.lengths.copy(), [], 0
        for uid in uids.tolist():
            start, stop = starts[uid - first_uid :][:2].tolist()
            before, after = old.tokens[start:stop], self._edit_row(uid, old.tokens[start:stop])
            runs += [old.tokens[copied:start], after]
            lengths[uid - first_uid], copied = len(after), stop
            was, now = (rows_hash(uid, row, np.array([len(row)])) for row in (before, after))
            hashes += [negated(was), now]
        return Rows(np.concatenate([*runs, old.tokens[copied:]]), lengths)

    def _edit_row(self, uid: int, tokens: Tokens) -> Tokens:
        spans, row = self._spans[slice(*self._uids.searchsorted([uid, uid + 1]))].to_pylist(), []
        for span in spans:
            if span["document"] in self._plan.matches.gone:
                row += self._fills.get((uid, span["position"]), [])
            else:
                own = tokens[span["position"] :][: span["length"]]
                row.append(Piece(span["document"], span["offset"], own))
        if uid in self._copies:
            row = self._insert(uid, row, len(tokens))
        row, position = row or [self._placeholder()], 0
        for document, offset, own in row:
            place = self._layout.split, uid, self._layout.batch_of(uid), position
            self._new.append((*place, len(own), document, offset, spans[0]["epoch"]))
            position += len(own)
        return np.concatenate([piece.tokens for piece in row])

    def _insert(self, uid: int, row: list[Piece], length: int) -> list[Piece]:
        request, number = self._job.request, self._copies[uid]
        manifest, tokens = request.base.manifest, request.insertions[number].text.tokens
        copy = Piece(manifest.accounts.documents.listed + number, 0, tokens)
        # With `truncate`, a row is one document.
        length = 0 if manifest.settings.get("packing") == "truncate" else length
        row, position, displaced = insert(row, copy, length, self._job.settings.seed, uid)
        self.changes.placed[uid] = position, length_of(displaced)
        for piece in displaced:
            self.changes.displaced[piece.document] += len(piece.tokens)
        return row

    def _placeholder(self) -> Piece:
        """No reader takes a row without a token."""
        spec, document = self._job.tokenizer, self._plan.placeholders[self._layout.split]
        token = next(
            each for each in (*spec.suffix[-1:], spec.eos_id, spec.pad_id, 0) if each is not None
        )
        self.changes.placeholders[document] += 1
        return Piece(document, 0, np.array([token], token_type(spec.highest_id)))

    def new_spans(self) -> pa.Table:
        if not self._new:
            return self._spans
        new = pa.table(list(map(list, zip(*self._new, strict=True))), schema=SPANS_SCHEMA)
        spans = pa.concat_tables([self._spans.filter(~np.isin(self._uids, self._touched)), new])
        return spans.take(np.argsort(column(spans, "uid"), kind="stable")).combine_chunks()
