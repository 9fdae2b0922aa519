"""journal.json: all that a run is about to move into its output, and to remove from it."""

import json
import re

import msgspec

from preshuffle import storage
from preshuffle.errors import DataError
from preshuffle.formats.layout import MANIFEST
from preshuffle.formats.manifest import Manifest, convert_manifest
from preshuffle.formats.metadata import DAMAGE, Hex, convert_checked, to_json, with_checksum
from preshuffle.messages import quoted


class Journal(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Paths within the output's folder. `obsolete` are removed, then the others moved in.

    There is at least one index, and the last one shows that all is in place.
    """

    run_id: Hex
    obsolete: list[str]
    files: list[str]
    indexes: list[str]
    checksum: Hex | None = None
    # The first release kept the new manifest here, and not among the staged files.
    manifest: Manifest | None = None


class _FirstJournal(msgspec.Struct, frozen=True):
    """As the first release wrote it. With `added`, the dataset only gains those files."""

    obsolete: list[str]
    added: list[str] = []


def encode_journal(journal: Journal) -> bytes:
    return to_json(with_checksum(journal))


def find_journal(url: str, paths: str) -> Journal | None:
    """Returns the journal, if there is one. It may name only what matches the pattern `paths`."""
    try:
        journal = _convert(json.loads(storage.read(url)))
        for path in (*journal.obsolete, *journal.files, *journal.indexes):
            if not re.fullmatch(paths, path) or ".." in path.split("/") or "\0" in path:
                raise ValueError(f"it names {quoted(path)}, which is no file of this output")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except DAMAGE as error:
        raise damaged_journal(url, str(error)) from None
    return journal


def damaged_journal(url: str, problem: str) -> DataError:
    return DataError(
        f"{storage.shown(url)} is damaged ({problem}); delete it and any unfinished output, then "
        "run again"
    )


def _convert(fields: object) -> Journal:
    if isinstance(fields, dict) and "manifest" in fields and "run_id" not in fields:
        old, manifest = msgspec.convert(fields, _FirstJournal), convert_manifest(fields["manifest"])
        listed = [file.path for file in manifest.files]
        if set(old.obsolete) & set(listed) or not set(old.added) <= set(listed):
            raise ValueError("it does not fit its manifest")
        return Journal(
            run_id=manifest.build_id,
            obsolete=[] if old.added else [MANIFEST, *old.obsolete],
            files=old.added or listed,
            indexes=[MANIFEST],
            manifest=manifest,
        )
    journal = convert_checked(fields, Journal)
    if not (journal.checksum and journal.indexes):
        raise ValueError("it is incomplete")
    return journal
