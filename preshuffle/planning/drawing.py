"""Draws a stage's documents: whole, and within each source the least seen first.

A source's documents fall into buckets, by their *level* (the quarters of a pass that earlier stages
gave them) and then by a hash. A bucket's first draw has its level as its priority, and each further
draw 4 more. A source gives its draws in that order until its quota is met.
"""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pyarrow as pa

from preshuffle.arrays import Ints, column
from preshuffle.errors import DataError
from preshuffle.formats.order import keyed, salt
from preshuffle.planning import mixing
from preshuffle.planning.mixing import Ring
from preshuffle.planning.settings import RecipeSettings

# The column `seen` counts in these parts of a pass. All here is part of format version 2.
PASS = 1024
HELD_OUT = -1
_LEVELS_IN_A_PASS = 4
_LEVEL_SHIFT = 16
_BUCKET_BITS = 10


@dataclass(frozen=True)
class SeenRing(Ring):
    """Also the tokens that earlier stages took of each bucket: each time, and each token once."""

    taken: Ints
    known: Ints

    def draws_up_to(self, priority: int) -> Ints:
        """Counts each bucket's draws: up to priority 5, levels 0, 1, 2 and 6 have 2, 2, 1 and 0."""
        levels = self.buckets >> _LEVEL_SHIFT
        counts: Ints = np.maximum((priority - levels) // _LEVELS_IN_A_PASS + 1, 0)
        return counts

    def widths(self, settings: RecipeSettings) -> Ints:
        """Quotas count what fills rows: tokens, or documents if each is a row."""
        return self.documents if settings.packing == "truncate" else self.tokens


@dataclass(frozen=True)
class Draw:
    """The passes of each bucket. The last pass of the bucket at `spare` goes beyond the quota."""

    passes: Ints
    spare: int | None = None


def buckets_of(documents: pa.Table, settings: RecipeSettings) -> Ints:
    """The hash is rounded like a floating-point number, so a small quota is met as well as a large.

    Copies of a text share a bucket, and so are seen equally often.
    """
    text = column(documents, "hash_high"), column(documents, "hash_low")
    draws = (keyed(salt("drawing", settings.order_seed), *text) >> np.uint64(24)).astype(np.int64)
    shifts = np.maximum(np.frexp(draws)[1] - _BUCKET_BITS, 0)
    levels = -(-column(documents, "seen") * _LEVELS_IN_A_PASS // PASS)
    buckets: Ints = (levels << _LEVEL_SHIFT) + (shifts << _BUCKET_BITS - 1) + (draws >> shifts)
    return buckets


def count_rings(documents: pa.Table, settings: RecipeSettings) -> dict[str, Ring]:
    tokens, seen = mixing.usable_tokens(documents, settings), column(documents, "seen")
    values = [buckets_of(documents, settings), np.ones_like(tokens), tokens]
    values += [tokens * seen // PASS, tokens * np.minimum(seen, PASS) // PASS]
    return {
        name: SeenRing.of(*(each[rows] for each in values))
        for name, rows in mixing.by_source(documents).items()
    }


def evenly_seen(ring: Ring, share: float, passes: float) -> SeenRing:
    """Stands for a source of which a `share` has had so many `passes`, and the rest none."""
    whole, part = divmod(passes, 1)
    counts = np.array([0, whole, whole + 1], np.int64)
    shares = np.array([1 - share, share * (1 - part), share * part])
    documents, tokens = (
        np.diff(np.round(np.cumsum(shares) * each.sum()).astype(np.int64), prepend=0)
        for each in (ring.documents, ring.tokens)
    )
    buckets = counts * _LEVELS_IN_A_PASS << _LEVEL_SHIFT
    return SeenRing.of(buckets, documents, tokens, tokens * counts, tokens * (counts > 0))


def set_quotas(rings: Mapping[str, SeenRing], settings: RecipeSettings) -> dict[str, Fraction]:
    """Returns how much each source gives to the stage, in the unit of `SeenRing.widths`."""
    mixing.check_names(rings, settings)
    steps, repeats, weights = settings.wanted_steps, settings.repeats, settings.weights
    # Without a number of steps, the stage is as large as what has not been seen.
    counted = {n: np.ones_like(r.tokens) if steps else r.draws_up_to(0) for n, r in rings.items()}
    wanted = {n: int(r.tokens @ counted[n]) * repeats.get(n, Fraction(1)) for n, r in rings.items()}
    if not any(wanted.values()):
        raise DataError(
            "earlier stages have seen every document, or --repeat leaves it out; add input, or "
            "set --steps to repeat the least seen"
        )
    if weights:
        wanted = mixing.reweigh(wanted, weights)
    for name, ring in rings.items():
        some = counted[name] if ring.tokens @ counted[name] else np.ones_like(ring.tokens)
        wanted[name] *= Fraction(int(ring.widths(settings) @ some), int(ring.tokens @ some))
    if steps:
        rows, total = steps * settings.batch_size, sum(wanted.values())
        tokens = (rows - 1) * settings.stride + settings.row_length
        needed = rows if settings.packing == "truncate" else tokens
        wanted = {name: each * needed / total for name, each in wanted.items()}
    free = {name: ring for name, ring in rings.items() if name not in repeats | weights}
    return wanted | _share_out(sum((wanted[name] for name in free), Fraction(0)), free, settings)


def _share_out(
    total: Fraction, rings: Mapping[str, SeenRing], settings: RecipeSettings
) -> dict[str, Fraction]:
    """Shares by size, but lets no source begin a pass before all have finished the one before."""

    def through(passes: int) -> dict[str, int]:
        priority = passes * _LEVELS_IN_A_PASS
        return {n: int(r.widths(settings) @ r.draws_up_to(priority)) for n, r in rings.items()}

    if not total:
        return dict.fromkeys(rings, total)
    sizes = {name: int(ring.widths(settings).sum()) for name, ring in rings.items()}
    enough = range(_highest_level(*rings.values()) + total // sum(sizes.values()) + 2)
    last = bisect.bisect_left(
        enough, math.ceil(total), key=lambda passes: sum(through(passes).values())
    )
    least, most = through(last - 1), through(last)
    rest, size_left, quotas = total - sum(least.values()), sum(sizes.values()), {}
    for name in sorted(rings, key=lambda name: Fraction(most[name] - least[name], sizes[name])):
        share = min(Fraction(most[name] - least[name]), rest * sizes[name] / size_left)
        quotas[name], rest, size_left = least[name] + share, rest - share, size_left - sizes[name]
    return quotas


def quota_tokens(ring: SeenRing, quota: Fraction, settings: RecipeSettings) -> int:
    return round(quota * ring.size / int(ring.widths(settings).sum()))


def draw(ring: SeenRing, quota: Fraction, settings: RecipeSettings) -> Draw:
    widths, reach = ring.widths(settings), math.ceil(quota)
    if not reach:
        return Draw(np.zeros_like(widths))
    enough = range(_highest_level(ring) + _LEVELS_IN_A_PASS * (reach // int(widths.sum()) + 1))
    last = bisect.bisect_left(enough, reach, key=lambda each: int(widths @ ring.draws_up_to(each)))
    passes = ring.draws_up_to(last - 1)
    due = np.flatnonzero(ring.draws_up_to(last) > passes)
    # What an earlier stage has seen is repeated before what this one has.
    due = due[np.argsort(passes[due], kind="stable")]
    ends = widths @ passes + np.cumsum(widths[due])
    count = int(np.searchsorted(ends, reach)) + 1
    passes[due[:count]] += 1
    return Draw(passes, int(due[count - 1]) if int(ends[count - 1]) > quota else None)


def _highest_level(*rings: SeenRing) -> int:
    return max(int(ring.buckets[-1]) for ring in rings) >> _LEVEL_SHIFT
