"""Checks of the numbers that callers pass."""

import operator

from preshuffle.errors import UsageError


def at_least(least: int, **options: int | None) -> None:
    """Raises a UsageError unless each option is None or an integer from `least` up."""
    for name, value in options.items():
        if value is not None and not (hasattr(value, "__index__") and value >= least):
            raise UsageError(f"{name} is {value!r}; give an integer of at least {least}")


def index_in(held: range, number: int, what: str, place: str) -> int:
    number = operator.index(number)
    if number not in held:
        remedy = f"choose one from {held[0]:,} to {held[-1]:,}" if held else "it is empty"
        raise IndexError(f"{place} has no {what} {number:,}; {remedy}")
    return number
