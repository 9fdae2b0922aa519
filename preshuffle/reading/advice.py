"""Warns at launch of input that is read as asked, but probably not as meant."""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence

from preshuffle.messages import listed
from preshuffle.reading import names
from preshuffle.reading.reader import ShardReader
from preshuffle.reading.settings import ReadSettings
from preshuffle.reading.shards import Listing, Shard

# Group 1 is the name of the file or folder, up to the word.
_HELD_OUT = re.compile(
    r"(?:^|/)((?:[^/]*?[-_.])??(?:validation|valid|val|dev|test|eval))(?=[-_./0-9]|$)",
    re.IGNORECASE,
)
_END_OF_TEXT = re.compile(r"^[ \t]*(<\|end_?of_?text\|>|</s>|<(?i:eo[sd])>)[ \t]*$", re.MULTILINE)
_SHARDS_LOOKED_AT = 3
_PIECES_LOOKED_AT = 50
_BYTES_LOOKED_AT = 2**20


def input_warnings(listing: Listing, read: ReadSettings, *, mixed: bool = True) -> list[str]:
    """`mixed` says that the documents of all shards go into one output."""
    found = [*listing.warnings, *_held_out_files(listing.shards if mixed else [])]
    if read.doc_separator is None and read.doc_boundary == "blank-line":
        texts = [s for s in listing.shards if names.input_format(s.url, read) in ("text", "tar")]
        looked_at = texts[:: len(texts) // _SHARDS_LOOKED_AT + 1]
        found += itertools.islice((w for s in looked_at for w in _wrong_cuts(s, read)), 1)
    return found


def _held_out_files(shards: Sequence[Shard]) -> Iterator[str]:
    matches = {s.name: match[1] for s in shards if (match := _HELD_OUT.search(s.name))}
    if 0 < len(matches) < len(shards):
        starts = sorted(set(matches.values()))
        flags = " ".join(f"--exclude {shlex.quote(start + '*')}" for start in starts[:4])
        yield (
            f"{listed(matches, 4)}: named as held-out data, but read like all other input; "
            f"to leave such files out, add {flags}"
        )


def _wrong_cuts(shard: Shard, read: ReadSettings) -> Iterator[str]:
    size, split_member = 0, None
    for piece in itertools.islice(ShardReader(shard, read), _PIECES_LOOKED_AT):
        if names.input_format(piece.name, read) == "text":
            texts = piece.parse().texts
            if match := _END_OF_TEXT.search("\n".join(texts)):
                yield (
                    f"{piece.name} has lines of {match[1]}, but is cut at blank lines; if those "
                    f"lines part its documents, set --doc-separator '{match[1]}'"
                )
            if piece.name != shard.name and len(texts) > 1:
                split_member = split_member or piece.name
        if (size := size + piece.size) >= _BYTES_LOOKED_AT:
            break
    if split_member:
        yield (
            f"{split_member} is cut at blank lines; if each member of the archive is one "
            "document, set --doc-boundary file"
        )
