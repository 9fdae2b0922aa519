"""The accounts of every command. Each step counts what it decides, and the last adds all up."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from preshuffle.formats.manifest import DocumentAccounts, Losses

T = TypeVar("T")


class Counts(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """In total, records read + split off = kept + all dropped."""

    records_read: int = 0
    # Of those, the records that have the source field, the id field, and the preferred one.
    with_source: int = 0
    with_id: int = 0
    with_preferred: int = 0
    # And those whose tokens an earlier run had made.
    records_reused: int = 0
    repaired: int = 0
    split_off: int = 0
    dropped: dict[str, int] = {}
    # By source, with --dedup near.
    losses: dict[str, Losses] = {}
    kept: int = 0
    held_out: int = 0
    tokens_in: int = 0
    tokens_written: int = 0
    sequences_written: int = 0
    bytes_written: int = 0

    @property
    def documents(self) -> DocumentAccounts:
        return msgspec.convert(self, DocumentAccounts, from_attributes=True)

    @property
    def counters(self) -> dict[str, int]:
        """Those of the figures that Beam shows while a job runs."""
        named = {f"dropped_{reason}": count for reason, count in self.dropped.items()}
        named |= {"documents_read": self.records_read, "documents_kept": self.kept}
        return {
            name: n for name, n in (named | {"tokens_written": self.tokens_written}).items() if n
        }


def add_up(reports: Iterable[Any]) -> Counts:
    """Adds up the Counts among `reports`."""
    numbers, dropped = Counter[str](), Counter[str]()
    losses = defaultdict[str, Losses](Losses)
    for counts in only(Counts, reports):
        fields = msgspec.structs.asdict(counts)
        dropped.update(fields.pop("dropped"))
        for source, lost in fields.pop("losses").items():
            losses[source] += lost
        numbers.update(fields)
    dropped_by, lost_by = dict(sorted((+dropped).items())), dict(sorted(losses.items()))
    return Counts(**numbers, dropped=dropped_by, losses=lost_by)


def only(kind: type[T], reports: Iterable[Any]) -> list[T]:
    return [report for report in reports if isinstance(report, kind)]
