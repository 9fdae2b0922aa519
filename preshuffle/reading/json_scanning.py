"""Finds the structure of JSON text without parsing it, one step of bytes after another."""

import numpy as np

from preshuffle.arrays import Ints

_MARKS = np.zeros(256, bool)
_MARKS[list(b'"[]{},')] = True
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_STEP_SIZE = 1 << 20


class Scanner:
    def __init__(self) -> None:
        self._escaped = False
        self._quotes = 0
        self._depth = 0

    def marks(self, data: bytes) -> Ints:
        """Returns where the brackets and commas are that lie in no string."""
        if not data:
            return np.zeros(0, np.int64)
        # With the escapes blanked out, every quote that is left opens or closes a string.
        plain = b"_" + data[1:] if self._escaped else data
        plain = plain.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = plain.endswith(b"\\")
        codes = np.frombuffer(plain, np.uint8)
        at = np.flatnonzero(_MARKS[codes])
        is_quote = codes[at] == ord('"')
        outside: Ints = at[~is_quote & ((self._quotes + np.cumsum(is_quote)) % 2 == 0)]
        self._quotes += int(is_quote.sum())
        return outside

    def delimiters(self, data: bytes) -> list[int]:
        """Finds an array's own brackets and commas.

        In `[{"a": "x,]"}, 2]` they are at 0, 13 and 16: the others are in a string or deeper.
        """
        at = self.marks(data)
        change = _DEPTH_CHANGE[np.frombuffer(data, np.uint8)[at]]
        after = self._depth + np.cumsum(change, dtype=np.int64)
        self._depth += int(change.sum())
        return [int(index) for index in at[np.maximum(after, after - change) <= 1]]


def has_more_values(data: bytes | memoryview, most: int) -> bool:
    """Counts each comma and each bracket as a value."""
    scanner, count = Scanner(), 0
    for start in range(0, len(data) if len(data) > most else 0, _STEP_SIZE):
        if (count := count + len(scanner.marks(bytes(data[start : start + _STEP_SIZE])))) > most:
            return True
    return False
