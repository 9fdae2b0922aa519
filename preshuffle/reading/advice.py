"""Warns at launch of input that is read as asked, but probably not as meant."""

import collections
import glob
import itertools
import re
import shlex
from collections.abc import Iterator, Sequence

from preshuffle.messages import listed
from preshuffle.reading import names
from preshuffle.reading.pairs import is_pair_file
from preshuffle.reading.reader import ShardReader
from preshuffle.reading.settings import ReadSettings
from preshuffle.reading.shards import Listing, Shard

# The groups are the name of the file or folder up to the word, and what follows that.
_HELD_OUT = re.compile(
    r"(?:^|/)((?:[^/]*?[-_.])??(?:validation|valid|val|dev|test|eval))([-_./0-9]|$)",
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
        kinds = ("text", "tar", None)
        shards = (shard for shard in listing.shards if not is_pair_file(shard.url, read))
        texts = [shard for shard in shards if names.input_format(shard.url, read) in kinds]
        looked_at = texts[:: len(texts) // _SHARDS_LOOKED_AT + 1]
        found += itertools.islice((w for s in looked_at for w in _wrong_cuts(s, read)), 1)
    return found


def _held_out_files(shards: Sequence[Shard]) -> Iterator[str]:
    matches = {
        s.name: _glob(*match.groups()) for s in shards if (match := _HELD_OUT.search(s.name))
    }
    if 0 < len(matches) < len(shards):
        globs = sorted(set(matches.values()))
        flags = " ".join(f"--exclude {shlex.quote(each)}" for each in globs[:4])
        yield (
            f"{listed(matches, 4)}: named as held-out data, but read like all other input; "
            f"to leave such files out, add {flags}"
        )


def _glob(start: str, then: str) -> str:
    """Matches dev-0.jsonl and its like, but not devops.jsonl."""
    rest = "" if then in ("/", "") else "[0-9]*" if then.isdigit() else f"{then}*"
    return glob.escape(start) + rest


def _wrong_cuts(shard: Shard, read: ReadSettings) -> Iterator[str]:
    size, in_members = 0, collections.Counter[str]()
    for piece in itertools.islice(ShardReader(shard, read), _PIECES_LOOKED_AT):
        if names.input_format(piece.name, read) == "text":
            texts = piece.parse().texts
            if match := _END_OF_TEXT.search("\n".join(texts)):
                yield (
                    f"{piece.name} has lines of {match[1]}, but is cut at blank lines; if those "
                    f"lines part its documents, set --doc-separator '{match[1]}'"
                )
            in_members[piece.name] += len(texts) * (piece.name != shard.name)
        if (size := size + piece.size) >= _BYTES_LOOKED_AT:
            break
    if split_member := next((name for name, count in in_members.items() if count > 1), None):
        yield (
            f"{split_member} is cut at blank lines; if each member of the archive is one "
            "document, set --doc-boundary file"
        )
