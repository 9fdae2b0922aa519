"""Adds up what the steps report, for the manifest."""

from collections import Counter
from collections.abc import Sequence

from preshuffle.building.arrange import Fates, Packed
from preshuffle.building.blocks import Receipt
from preshuffle.formats.manifest import Accounts, DocumentAccounts, SourceSummary, TokenAccounts
from preshuffle.planning.plan import Plan
from preshuffle.planning.schedule import Schedule
from preshuffle.planning.settings import RecipeSettings


def balance(
    settings: RecipeSettings,
    receipts: Sequence[Receipt],
    fates: Sequence[Fates],
    packed: Sequence[Packed],
    plan: Plan,
    written: int,
) -> Accounts:
    """`written` is counted in the chunks; every other figure comes from an earlier step."""
    tokens_in = sum(each.tokens for each in fates)
    shared = settings.row_length - settings.stride
    streams = [placed for placed in plan.streams if placed.written]
    if settings.packing == "concat":
        used = sum(placed.written * settings.stride + shared for placed in streams)
    else:
        used = sum(sum(each.tokens.values()) for each in packed)
        used += sum(p.stream.tokens for p in streams if p.stream.split == "validation")
    accounts = Accounts(
        documents=DocumentAccounts(
            records_read=sum(receipt.records_read for receipt in receipts),
            split_off=sum(receipt.split_off for receipt in receipts),
            kept=sum(each.kept for each in fates),
            held_out=sum(each.held_out for each in fates),
            dropped=dict(sorted(sum((each.dropped for each in fates), Counter[str]()).items())),
            repaired=sum(receipt.repaired for receipt in receipts),
        ),
        tokens=TokenAccounts(
            tokens_in=tokens_in,
            repeated=plan.whole_tokens - tokens_in,
            overlap=sum((placed.written - 1) * shared for placed in streams),
            written=written,
            left_over=sum(placed.stream.tokens for placed in plan.streams) - used,
            cut_off=plan.whole_tokens - plan.tokens,
        ),
    )
    accounts.require_balance()
    return accounts


def summarize_sources(
    settings: RecipeSettings, schedule: Schedule, packed: Sequence[Packed]
) -> dict[str, SourceSummary]:
    written = sum((Counter(each.tokens) for each in packed), Counter[int]())
    new_share = settings.stride / settings.row_length
    return {
        name: SourceSummary(
            documents=int(ring.documents.sum()),
            tokens=ring.size,
            written=written[number],
            asked_share=float(
                settings.weights.get(name, schedule.quotas[name] / sum(schedule.quotas.values()))
            ),
            achieved_share=written[number] / written.total(),
            passes=round(written[number] * new_share / ring.size, 4),
        )
        for number, (name, ring) in enumerate(schedule.rings.items())
    }
