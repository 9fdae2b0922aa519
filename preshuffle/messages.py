"""Puts users' data in one-line messages, safely."""

from collections.abc import Iterable

from preshuffle.errors import DataError


def printable(text: str) -> str:
    """Escapes whatever would break the line or drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(text: str, most: int = 60) -> str:
    return f'"{printable(text[:most])}{"..." if len(text) > most else ""}"'


def listed(names: Iterable[str], most: int = 8) -> str:
    every = list(names)
    shown = ", ".join(quoted(name) for name in every[:most]) or "none"
    return f"{shown} and {len(every) - most:,} more" if len(every) > most else shown


def error_at(name: str, line: int | None, problem: str, unit: str = "line") -> DataError:
    place = name if line is None else f"{name} {unit} {line}"
    return DataError(printable(f"{place}: {problem}"))


def too_long(name: str, line: int, limit: int, hint: str = "", unit: str = "line") -> DataError:
    problem = f"a record is longer than {limit:,} bytes; {hint}raise --max-record-size"
    return error_at(name, line, problem, unit)
