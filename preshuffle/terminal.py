"""Text and numbers as a terminal should show them."""

import re

# Control characters but tab and newline, direction overrides, and undecodable bytes of file names.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Spells out each character that a terminal would obey: ESC becomes `\\x1b`."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def amount(number: float, unit: str = "") -> str:
    """Gives three digits: 1234567 is `1.23 MB` for the unit "B", and `1.23M rows` for " rows"."""
    prefix = ""
    for larger in "kMGTP":
        if number < 999.5:
            break
        number, prefix = number / 1000, larger
    return f"{number:.3g} {prefix}B" if unit == "B" else f"{number:.3g}{prefix}{unit}"
