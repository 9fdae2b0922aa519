"""Which steps saw a phrase. It is looked for in decoded rows, so its tokens do not matter."""

import bisect
import re

import msgspec

from preshuffle.arrays import Tokens
from preshuffle.errors import UsageError
from preshuffle.formats.layout import SPLITS, Split
from preshuffle.formats.stages import Stage, stretches
from preshuffle.inspecting.sweep import BatchRange, batch_ranges, sweep
from preshuffle.inspecting.tables import Document, Provenance
from preshuffle.tokenizing.decoder import Decoder, dataset_decoder

_CONTEXT_CHARACTERS = 40


class Hit(msgspec.Struct, kw_only=True):
    """A row that holds the phrase. All but `matches` describe its first match."""

    split: Split
    batch_idx: int
    uid: int
    matches: int
    position: int
    excerpt: str
    origin: Document | None = None


class Findings(msgspec.Struct, kw_only=True):
    """The counts and `batches` are complete; `hits` are the first few."""

    matches: int = 0
    rows: int = 0
    batches: dict[Split, list[int]] = msgspec.field(default_factory=dict)
    hits: list[Hit] = msgspec.field(default_factory=list)


def find(run: list[Stage], phrase: str, *, ignore_case: bool, limit: int, workers: int) -> Findings:
    """Searches every row of every split. A phrase that a row's edge cuts in two is not found."""
    if not phrase:
        raise UsageError("the phrase is empty")
    forms = dict.fromkeys(
        [phrase, dataset_decoder(run[-1].root, run[-1].manifest).as_stored(phrase)]
    )
    pattern = re.compile("|".join(map(re.escape, forms)), re.IGNORECASE if ignore_case else 0)
    total = Findings()
    for found in sweep(_search, batch_ranges(run, workers), workers, pattern, limit):
        total.matches += found.matches
        total.rows += found.rows
        total.hits += found.hits[: limit - len(total.hits)]
        for split, batches in found.batches.items():
            total.batches.setdefault(split, []).extend(batches)
    for split in SPLITS:
        for stretch in stretches(run, split):
            hits = [hit for hit in total.hits if hit.split == split and hit.uid in stretch.uids]
            _add_origins(Provenance(stretch.stage, run), hits)
    return total


def _search(part: BatchRange, pattern: re.Pattern[str], limit: int) -> Findings:
    layout, decoder, found = part.layout, part.decoder(), Findings()
    for batch, rows in part.read():
        before = found.rows
        for rank, text in enumerate(decoder.decode_rows(rows)):
            if not (first := pattern.search(text)):
                continue
            matches = len(pattern.findall(text))
            found.matches += matches
            found.rows += 1
            if len(found.hits) < limit:
                start = max(0, first.start() - _CONTEXT_CHARACTERS)
                hit = Hit(
                    split=layout.split,
                    batch_idx=batch,
                    uid=layout.uid_of(batch) + rank,
                    matches=matches,
                    position=_token_at(decoder, rows[rank], text[: first.start() + 1]),
                    excerpt=text[start : first.end() + _CONTEXT_CHARACTERS],
                )
                found.hits.append(hit)
        if found.rows > before:
            found.batches.setdefault(layout.split, []).append(batch)
    return found


def _token_at(decoder: Decoder, row: Tokens, start: str) -> int:
    """Returns the position of the token that holds the last character of the row's `start`."""
    return bisect.bisect_left(
        range(len(row) - 1), len(start), key=lambda n: len(decoder.decode_rows([row[: n + 1]])[0])
    )


def _add_origins(provenance: Provenance, hits: list[Hit]) -> None:
    by_row = {(hit.split, hit.uid): hit for hit in hits}
    holding = [
        span
        for split in {hit.split for hit in hits}
        for span in provenance.spans_in(split, [hit.uid for hit in hits if hit.split == split])
        if 0 <= by_row[split, span.uid].position - span.position < span.length
    ]
    origins = {d.document: d for d in provenance.documents(document={s.document for s in holding})}
    for span in holding:
        by_row[span.split, span.uid].origin = origins[span.document]
