"""Gives each document that fails a filter the name of the first one it fails."""

import functools
import math

from preshuffle._filtering.settings import FilterSettings
from preshuffle._reading.records import Records


def prepare_filters(settings: FilterSettings) -> bytes:
    """Checks the filters, and returns what workers need to apply them."""
    return b""


@functools.lru_cache(maxsize=1)
def load_filters(settings: FilterSettings, url: str) -> "Filters":
    return Filters(settings)


class Filters:
    def __init__(self, settings: FilterSettings) -> None:
        self._settings = settings
        self.fields: tuple[str, ...] = ()
        self.whole_records = False

    def judge(self, records: Records) -> tuple[list[str | None], list[str | None]]:
        """Returns, for each text, why it is dropped (None if it is kept) and any detail."""
        shortest, longest = self._settings.min_doc_length, self._settings.max_doc_length or math.inf
        reasons = [
            "too_short" if length <= shortest else "too_long" if length > longest else None
            for length in map(len, records.texts)
        ]
        return reasons, [None] * len(reasons)
