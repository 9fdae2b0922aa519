"""Gives each document that fails a filter the name of the first one it fails."""

import functools
import math
import re
from collections.abc import Callable, Sequence

import msgspec

from preshuffle import storage
from preshuffle.building.evaluation import read_evaluation
from preshuffle.errors import DataError, UsageError
from preshuffle.filtering import c4, gopher
from preshuffle.filtering.conditions import Condition
from preshuffle.filtering.functions import FunctionCode, UserFunction, find_function
from preshuffle.filtering.overlap import Ngrams, Overlap
from preshuffle.filtering.settings import FilterSettings
from preshuffle.messages import printable, quoted
from preshuffle.reading.reader import ShardReader
from preshuffle.reading.records import Records
from preshuffle.reading.settings import ReadSettings
from preshuffle.reading.shards import Shard

# A reason to drop a document and any detail, or None to keep it.
Verdict = tuple[str, str | None] | None
# Judges the documents at these indices.
Step = Callable[[Records, list[int]], list[Verdict]]

_PRESETS = {"gopher": gopher.judge, "c4": c4.judge}


class Prepared(msgspec.Struct, frozen=True):
    """What the filters take from files."""

    functions: list[FunctionCode] = []
    ngrams: Ngrams | None = None


def prepare_filters(settings: FilterSettings) -> bytes:
    """Checks the filters, and returns what workers need to apply them.

    The bytes change when an evaluation text or the module of a function does, and only then.
    """
    if not _needs_files(settings):
        return b""
    functions = [find_function(target) for target in settings.filter_function]
    ngrams = read_evaluation(settings) if settings.decontaminate else None
    return msgspec.msgpack.encode(Prepared(functions, ngrams))


def check_fields(settings: FilterSettings, read: ReadSettings, shards: Sequence[Shard]) -> None:
    """Refuses a condition that no record gives a value, and that would so pass every document.

    Only --on-missing-field keep allows that. Reads until each condition has met a value.
    """
    unmet = settings.field_conditions() if settings.on_missing_field == "keep" else []
    fields = sorted({condition.field for condition in unmet})
    pieces = (piece for shard in shards for piece in ShardReader(shard, read, fields))
    while unmet and (piece := next(pieces, None)):
        values = piece.parse().fields
        unmet = [each for each in unmet if all(each.holds(v) is None for v in values[each.field])]
    if unmet and shards:
        problem = f"no record has a value to compare in {quoted(unmet[0].field)}"
        raise UsageError(printable(f"{unmet[0].given}: {problem}; check the field's name"))


@functools.lru_cache(maxsize=1)
def load_filters(settings: FilterSettings, url: str) -> "Filters":
    """Returns the filters of `settings`. `url` holds what `prepare_filters` returned."""
    return Filters(settings, storage.read(url) if _needs_files(settings) else b"")


def _needs_files(settings: FilterSettings) -> bool:
    return bool(settings.filter_function or settings.decontaminate)


class Filters:
    """Applies the filters in order. Each sees only the documents that those before it kept.

    The reader must fetch `fields`, and whole records if `whole_records` is set.
    """

    def __init__(self, settings: FilterSettings, blob: bytes = b"") -> None:
        prepared = msgspec.msgpack.decode(blob, type=Prepared) if blob else Prepared()
        conditions = settings.field_conditions()
        self._settings = settings
        self.fields = tuple(dict.fromkeys(condition.field for condition in conditions))
        self.whole_records = bool(prepared.functions)
        self._steps: list[Step] = [
            *(functools.partial(_by_field, each, settings.on_missing_field) for each in conditions),
            *(functools.partial(_by_preset, name) for name in settings.filter_preset),
            *(functools.partial(_by_function, UserFunction(each)) for each in prepared.functions),
        ]
        if prepared.ngrams is not None:
            self._steps.append(functools.partial(_by_overlap, Overlap(prepared.ngrams)))

    def judge(self, records: Records) -> tuple[list[str | None], list[str | None]]:
        """Returns, for each text, why it is dropped (None if it is kept) and any detail.

        A DataError's message starts with the line, for the caller to put the file before.
        """
        shortest, longest = self._settings.min_doc_length, self._settings.max_doc_length or math.inf
        reasons: list[str | None] = [
            "too_short" if length <= shortest else "too_long" if length > longest else None
            for length in map(len, records.texts)
        ]
        details: list[str | None] = [None] * len(reasons)
        for step in self._steps:
            kept = [index for index, reason in enumerate(reasons) if reason is None]
            for index, verdict in zip(kept, step(records, kept), strict=True):
                if verdict is not None:
                    reasons[index], details[index] = verdict
        return reasons, details


def _by_field(
    condition: Condition, on_missing: str, records: Records, indices: list[int]
) -> list[Verdict]:
    name, values = _snake_case(condition.field), records.fields[condition.field]
    failed, missing = (f"field_{name}", condition.given), (f"missing_{name}", condition.given)
    verdicts: list[Verdict] = []
    for index in indices:
        holds = condition.holds(values[index])
        if holds is not None:
            verdicts.append(None if holds == condition.keep else failed)
        elif on_missing == "stop":
            raise _no_value(condition, values[index], records.lines[index])
        else:
            verdicts.append(missing if on_missing == "drop" else None)
    return verdicts


def _no_value(condition: Condition, value: object, line: int) -> DataError:
    found = "missing or null" if value is None else quoted(str(value))
    wanted = "a number" if condition.needs_number else "a value"
    return DataError(
        printable(
            f"line {line}: {quoted(condition.field)} is {found}, and {condition.given} needs "
            f"{wanted}; check the field's name, or set --on-missing-field to drop or keep"
        )
    )


def _by_preset(name: str, records: Records, indices: list[int]) -> list[Verdict]:
    reasons = _PRESETS[name]([records.texts[index] for index in indices])
    return [None if reason is None else (reason, None) for reason in reasons]


def _by_function(function: UserFunction, records: Records, indices: list[int]) -> list[Verdict]:
    assert records.whole is not None
    texts, whole, lines = records.texts, records.whole, records.lines
    failed = f"function_{_snake_case(function.name)}", None
    return [None if function.keeps(texts[i], whole[i], lines[i]) else failed for i in indices]


def _by_overlap(overlap: Overlap, records: Records, indices: list[int]) -> list[Verdict]:
    matches = overlap.find([records.texts[index] for index in indices])
    return [None if match is None else ("contaminated", match) for match in matches]


def _snake_case(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_").lower()
