"""Gives each document that fails a filter the name of the first one it fails."""

import math

from preshuffle._filtering.settings import FilterSettings
from preshuffle._reading.records import Records


def drop_reasons(records: Records, settings: FilterSettings) -> list[str | None]:
    """Returns, for each text, why it is dropped, or None if it is kept."""
    shortest, longest = settings.min_doc_length, settings.max_doc_length or math.inf
    return [
        "too_short" if length <= shortest else "too_long" if length > longest else None
        for length in map(len, records.texts)
    ]
