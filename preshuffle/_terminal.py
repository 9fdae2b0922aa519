"""Keeps users' text from acting on a terminal."""

import re

# Control characters but tab and newline, direction overrides, and undecodable bytes of file names.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Spells out each character that a terminal would obey: ESC becomes `\\x1b`."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)
