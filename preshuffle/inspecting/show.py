"""What a step saw: rows as text, cut at the documents' boundaries."""

import itertools
from collections import defaultdict

import msgspec

from preshuffle.arrays import Tokens
from preshuffle.errors import UsageError
from preshuffle.formats.layout import Split
from preshuffle.inspecting.opening import Opened, Section
from preshuffle.inspecting.tables import Document, Provenance, Span


class Passage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A span with its text. Without provenance it is the whole row; without a tokenizer, ids."""

    position: int
    length: int
    offset: int | None = None
    epoch: int | None = None
    origin: Document | None = None
    text: str | None = None
    token_ids: list[int] | None = None


class ShownRow(msgspec.Struct, frozen=True, kw_only=True):
    split: Split
    batch_idx: int
    uid: int
    spans: list[Passage]


def show_batch(opened: Opened, split: Split, batch: int) -> list[ShownRow]:
    layout = _section_with(opened.sections(split), split, "--batch", batch).layout
    return show_rows(opened, split, list(layout.uids(range(batch, batch + 1))))


def show_rows(opened: Opened, split: Split, uids: list[int]) -> list[ShownRow]:
    shown, sections = [], opened.sections(split)
    for section, some in itertools.groupby(
        uids, lambda uid: _section_with(sections, split, "--uid", uid)
    ):
        places = {uid: uid - section.reader.catalog.uid_shift for uid in some}
        rows = {uid: section.reader.read(at, at + 1).tokens for uid, at in places.items()}
        shown += _show(opened, section, rows)
    return shown


def _section_with(sections: list[Section], split: Split, flag: str, number: int) -> Section:
    if not sections:
        raise UsageError(f"this dataset has no {split} split; it has train")
    held = [each.uids if flag == "--uid" else each.batches for each in sections]
    for section, numbers in zip(sections, held, strict=True):
        if number in numbers:
            return section
    raise UsageError(
        f"{flag} {number} is not in the {split} split, which has {held[0][0]} to {held[-1][-1]}"
    )


def _show(opened: Opened, section: Section, rows: dict[int, Tokens]) -> list[ShownRow]:
    layout, decoder = section.layout, opened.decoder() if opened.has_tokenizer else None
    spans, origins = [], {}
    if section.stage:
        provenance = Provenance(section.stage, opened.run)
        spans = provenance.spans_in(layout.split, rows)
        origins = {
            d.document: d for d in provenance.documents(document={s.document for s in spans})
        }

    def passage(row: Tokens, span: Span | None) -> Passage:
        ids = row[span.position : span.position + span.length] if span else row
        return Passage(
            position=span.position if span else 0,
            length=len(ids),
            offset=span.offset if span else None,
            epoch=span.epoch if span else None,
            origin=origins[span.document] if span else None,
            text=decoder.decode(ids) if decoder else None,
            token_ids=None if decoder else ids.tolist(),
        )

    passages = defaultdict(list)
    for span in spans:
        passages[span.uid].append(passage(rows[span.uid], span))
    return [
        ShownRow(
            split=layout.split,
            batch_idx=layout.batch_of(uid),
            uid=uid,
            spans=passages[uid] or [passage(row, None)],
        )
        for uid, row in rows.items()
    ]
