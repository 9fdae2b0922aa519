"""What a step saw: rows as text, cut at the documents' boundaries."""

from collections import defaultdict

import msgspec

from preshuffle.arrays import Tokens
from preshuffle.errors import UsageError
from preshuffle.formats.layout import Layout, Split
from preshuffle.formats.manifest import Manifest
from preshuffle.inspecting.tables import Document, Provenance, Span
from preshuffle.loading.dataset import Dataset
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


def show_batch(root: str, manifest: Manifest, split: Split, batch: int) -> list[ShownRow]:
    layout = _layout_with(manifest, split, "--batch", [batch])
    rows = zip(layout.uids(range(batch, batch + 1)), Dataset(root, split).rows(batch), strict=True)
    return _show(root, manifest, layout, dict(rows))


def show_rows(root: str, manifest: Manifest, split: Split, uids: list[int]) -> list[ShownRow]:
    layout, dataset = _layout_with(manifest, split, "--uid", uids), Dataset(root, split)
    return _show(root, manifest, layout, {uid: dataset.row(uid) for uid in uids})


def _layout_with(manifest: Manifest, split: Split, flag: str, numbers: list[int]) -> Layout:
    if split not in manifest.splits:
        raise UsageError(f"this dataset has no {split} split; it has {', '.join(manifest.splits)}")
    layout = manifest.splits[split].layout
    count = layout.rows if flag == "--uid" else layout.batches
    for number in (each for each in numbers if not 0 <= each < count):
        raise UsageError(f"{flag} {number} is not in the {split} split, which has 0 to {count - 1}")
    return layout


def _show(root: str, manifest: Manifest, layout: Layout, rows: dict[int, Tokens]) -> list[ShownRow]:
    provenance = Provenance(root, manifest)
    decoder = dataset_decoder(root, manifest) if manifest.tokenizer else None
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
            batch_idx=uid // layout.batch_size,
            uid=uid,
            spans=passages[uid] or [passage(row, None)],
        )
        for uid, row in rows.items()
    ]
