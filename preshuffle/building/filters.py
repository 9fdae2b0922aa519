"""Checks the filters at launch, and reads what they take from files: code, evaluation texts."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence

import msgspec

from preshuffle.errors import PreshuffleError, UsageError
from preshuffle.filtering.filters import Prepared
from preshuffle.filtering.functions import find_function
from preshuffle.filtering.overlap import Ngrams, index_ngrams
from preshuffle.filtering.settings import FilterSettings
from preshuffle.messages import error_at, listed, printable, quoted
from preshuffle.reading.lists import reworded
from preshuffle.reading.reader import ShardReader
from preshuffle.reading.settings import InputSettings, ReadSettings
from preshuffle.reading.shards import Shard, find_shards


def prepare_filters(settings: FilterSettings) -> bytes:
    """Checks the filters, and returns what workers need to apply them.

    The bytes change when an evaluation text or the module of a function does, and only then.
    """
    if not (settings.functions or settings.decontaminate):
        return b""
    functions = [find_function(flag, target) for flag, target in settings.functions]
    ngrams = _read_evaluation(settings) if settings.decontaminate else None
    return msgspec.msgpack.encode(Prepared(functions, ngrams))


def check_fields(settings: FilterSettings, read: ReadSettings, shards: Sequence[Shard]) -> None:
    """Refuses a condition that no record gives a value, and that would so pass every document.

    Only --on-missing-field keep allows that. Reads until each condition has met a value.
    """
    if not getattr(settings, "source_field", None) and shards:
        check_sources(settings, {shard.source for shard in shards})
    unmet = settings.field_conditions() if settings.on_missing_field == "keep" else []
    fields = sorted({condition.field for condition in unmet})
    pieces = (piece for shard in shards for piece in ShardReader(shard, read, fields))
    while unmet and (piece := next(pieces, None)):
        values = piece.parse().fields
        unmet = [each for each in unmet if all(each.holds(v) is None for v in values[each.field])]
    if unmet and shards:
        problem = f"no record has a value to compare in {quoted(unmet[0].field)}"
        raise UsageError(printable(f"{unmet[0].given}: {problem}; check the field's name"))


def check_sources(settings: FilterSettings, found: Collection[str]) -> None:
    """Refuses a condition for a source that is not there."""
    for condition in settings.field_conditions():
        if condition.source is not None and condition.source not in found:
            names = listed(sorted(map(quoted, found)))
            raise UsageError(
                printable(f"{condition.given}: no source has that name (found {names})")
            )


def evaluation_shards(settings: FilterSettings) -> list[Shard]:
    given = InputSettings(input=settings.decontaminate)
    return find_shards(given, ReadSettings()).shards if given.input else []


def _read_evaluation(settings: FilterSettings) -> Ngrams:
    """Returns the n-grams of every field asked for, or raises UsageError."""
    try:
        texts, places = _texts(settings)
    except PreshuffleError as error:
        message = reworded(error, "--decontaminate", {"--text-field": "--decontaminate-field"})
        raise UsageError(f"evaluation texts: {message}") from error
    ngrams = index_ngrams(texts, places, settings.decontaminate_ngram)
    if not ngrams.hashes:
        raise UsageError("the evaluation texts have no words; check --decontaminate-field")
    return ngrams


def _texts(settings: FilterSettings) -> tuple[list[str], list[str]]:
    """Benchmarks name their fields differently, so a file need have only one of the fields."""
    texts, places = [], []
    unseen = dict.fromkeys(settings.decontaminate_field)
    for shard in evaluation_shards(settings):
        found: set[tuple[str, int, str]] = set()
        problem = "no text"
        for field in settings.decontaminate_field:
            absences: list[str] = []
            if some := set(_field_texts(shard, field, absences)):
                found |= some
                unseen.pop(field, None)
            elif absences:
                problem = absences[0]
        if not found:
            raise error_at(shard.name, None, f"{problem}; set --decontaminate-field")
        for file, line, text in sorted(found):
            texts.append(text)
            places.append(f"{file}:{line}")
    for field in unseen:
        raise UsageError(f"no file has text in {quoted(field)}; check --decontaminate-field")
    return texts, places


def _field_texts(shard: Shard, field: str, absences: list[str]) -> Iterator[tuple[str, int, str]]:
    """Yields files, lines and texts. Notes in `absences` what is said where `field` is not."""
    read = ReadSettings(text_field=(field,), doc_boundary="line", on_bad_record="skip")
    absent = re.compile(rf"no {re.escape(quoted(field))} (field|column) \(found .*\)")
    try:
        for piece in ShardReader(shard, read):
            records = piece.parse()
            yield from zip(itertools.repeat(piece.name), records.lines, records.texts)
            for reject in records.rejects:
                if absent.match(reject.detail):
                    absences[:] = absences or [reject.detail]
                elif reject.reason == "bad_record":
                    problem = f"{reject.detail}; mend it or check --decontaminate-field"
                    raise error_at(piece.name, reject.line, problem)
    except PreshuffleError as error:
        # A table without the column fails as a whole.
        if not (match := absent.search(str(error))):
            raise
        absences.append(match[0])
