"""Reads the evaluation texts that --decontaminate names."""

import re
from collections.abc import Iterator

from preshuffle.errors import PreshuffleError, UsageError
from preshuffle.filtering.overlap import Ngrams, index_ngrams
from preshuffle.filtering.settings import FilterSettings
from preshuffle.messages import error_at, quoted
from preshuffle.reading.reader import ShardReader
from preshuffle.reading.settings import InputSettings, ReadSettings
from preshuffle.reading.shards import Shard, find_shards

# The reader's remedies name the corpus's flags, which do not apply to these files.
_REMEDIES = {
    r"set --input-format.*": "name it .jsonl, .json, .parquet, .csv, .tsv or .txt",
    r"set --encoding.*": "convert it to UTF-8",
    r"--text-field": "--decontaminate-field",
    r"--input\b": "--decontaminate",
}


def read_evaluation(settings: FilterSettings) -> Ngrams:
    """Returns the n-grams of every field asked for, or raises UsageError."""
    try:
        texts, places = _texts(settings)
    except PreshuffleError as error:
        message = str(error)
        for theirs, ours in _REMEDIES.items():
            message = re.sub(theirs, ours, message)
        raise UsageError(f"evaluation texts: {message}") from error
    ngrams = index_ngrams(texts, places, settings.decontaminate_ngram)
    if not ngrams.hashes:
        raise UsageError("the evaluation texts have no words; check --decontaminate-field")
    return ngrams


def _texts(settings: FilterSettings) -> tuple[list[str], list[str]]:
    """Benchmarks name their fields differently, so a file need have only one of the fields."""
    texts, places = [], []
    unseen = dict.fromkeys(settings.decontaminate_field)
    for shard in find_shards(InputSettings(input=settings.decontaminate), ReadSettings()).shards:
        found: set[tuple[int, str]] = set()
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
        for line, text in sorted(found):
            texts.append(text)
            places.append(f"{shard.name}:{line}")
    for field in unseen:
        raise UsageError(f"no file has text in {quoted(field)}; check --decontaminate-field")
    return texts, places


def _field_texts(shard: Shard, field: str, absences: list[str]) -> Iterator[tuple[int, str]]:
    """Yields lines and texts. Notes in `absences` what the reader says where `field` is not."""
    read = ReadSettings(text_field=(field,), doc_boundary="line", on_bad_record="skip")
    absent = re.compile(rf"no {re.escape(quoted(field))} (field|column) \(found .*\)")
    try:
        for piece in ShardReader(shard, read):
            records = piece.parse()
            yield from zip(records.lines, records.texts, strict=True)
            for reject in records.rejects:
                if absent.match(reject.detail):
                    absences[:] = absences or [reject.detail]
                elif reject.reason == "bad_record":
                    problem = f"{reject.detail}; mend it or check --decontaminate-field"
                    raise error_at(shard.name, reject.line, problem)
    except PreshuffleError as error:
        # A table without the column fails as a whole.
        if not (match := absent.search(str(error))):
            raise
        absences.append(match[0])
