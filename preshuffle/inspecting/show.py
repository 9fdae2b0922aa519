"""What a step saw: rows as text, cut at the documents' boundaries."""

import itertools
from collections import defaultdict

import msgspec

from preshuffle.arrays import Tokens
from preshuffle.errors import UsageError
from preshuffle.formats.layout import Split
from preshuffle.formats.stages import Stage, Stretch, stretches
from preshuffle.inspecting.tables import Document, Provenance, Span
from preshuffle.loading.dataset import stretch_reader
from preshuffle.tokenizing.decoder import dataset_decoder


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


def show_batch(run: list[Stage], split: Split, batch: int) -> list[ShownRow]:
    layout = _stretch_with(run, split, "--batch", batch).layout
    return show_rows(run, split, list(layout.uids(range(batch, batch + 1))))


def show_rows(run: list[Stage], split: Split, uids: list[int]) -> list[ShownRow]:
    shown = []
    for stretch, some in itertools.groupby(
        uids, lambda uid: _stretch_with(run, split, "--uid", uid)
    ):
        reader = stretch_reader(stretch)
        places = {uid: uid - reader.catalog.uid_shift for uid in some}
        shown += _show(
            run, stretch, {u: reader.read(at, at + 1).tokens for u, at in places.items()}
        )
    return shown


def _stretch_with(run: list[Stage], split: Split, flag: str, number: int) -> Stretch:
    if not (found := stretches(run, split)):
        raise UsageError(f"this dataset has no {split} split; it has train")
    for stretch in found:
        if number in (held := stretch.uids if flag == "--uid" else stretch.batches):
            return stretch
    raise UsageError(f"{flag} {number} is not in the {split} split, which has 0 to {held[-1]}")


def _show(run: list[Stage], stretch: Stretch, rows: dict[int, Tokens]) -> list[ShownRow]:
    stage, layout = stretch.stage, stretch.layout
    provenance = Provenance(stage, run)
    decoder = dataset_decoder(stage.root, stage.manifest) if stage.manifest.tokenizer else None
    spans = provenance.spans_in(layout.split, rows)
    origins = {d.document: d for d in provenance.documents(document={s.document for s in spans})}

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
