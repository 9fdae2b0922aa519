"""The lines that close `convert` and `tokenize`."""

from collections.abc import Iterator, Sequence

from preshuffle.building.launch import Order
from preshuffle.messages import amount, counted
from preshuffle.running.handover import Tally

Facts = list[tuple[str, str]]
_MOST_NAMES = 5


def account_for(
    order: Order, tally: Tally, without_effect: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Yields a label and a line for what was read, what was dropped and what was ignored."""
    shards = order.shards
    yield "input", f"{counted(len(shards), 'shard')}, {amount(sum(s.size for s in shards), 'B')}"
    if order.passed_over:
        yield "passed over", _some(order.passed_over)
    if without_effect:
        yield "no effect", ", ".join(without_effect)
    counts = {"read": tally.records_read, "split off": tally.split_off, "kept": tally.documents}
    counts |= {"repaired": tally.repaired}
    counts |= {f"dropped as {reason}": count for reason, count in tally.dropped.items()}
    yield "documents", ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    if tally.empty:
        yield "left empty", _some(tally.empty)


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")
