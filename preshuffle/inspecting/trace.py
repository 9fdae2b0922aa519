"""Which steps saw a document, or why none did."""

from collections import defaultdict

import msgspec

from preshuffle import storage
from preshuffle.errors import UsageError
from preshuffle.formats.hashing import checksum
from preshuffle.formats.manifest import Manifest, as_recorded
from preshuffle.inspecting.tables import Document, Provenance, Span

_MOST_NAMES = 5


class Trace(msgspec.Struct, frozen=True, kw_only=True):
    """One document's fate. docs/provenance.md describes the fields."""

    origin: Document
    spans: list[Span]
    first_step: int | None
    first_checkpoint: int | None
    duplicate_of: int | None


class Tracer:
    """Each method returns the matching documents and, for a dropped duplicate, the kept copy."""

    def __init__(self, root: str, manifest: Manifest) -> None:
        self._manifest = manifest
        self._provenance = Provenance(root, manifest).required()

    def by_id(self, value: str) -> list[Trace]:
        if not self._manifest.settings.get("id_field"):
            raise UsageError("this dataset was built without --id-field; use --line or --text")
        return self._trace(self._provenance.documents(id=[value]))

    def by_line(self, place: str) -> list[Trace]:
        file, _, line = place.rpartition(":")
        if not (file and line.isdecimal() and len(line) < 19):
            raise UsageError(f"--line takes FILE:N, such as 00.jsonl.zst:17, not {place!r}")
        return self._trace(self._provenance.documents(line=[int(line)], file=[self._shard(file)]))

    def by_text(self, *spellings: bytes) -> list[Trace]:
        return self._trace(self._with_hashes(set(map(checksum, spellings))))

    @property
    def has_pairs(self) -> bool:
        return any(each.name.lower().endswith(".idx") for each in self._manifest.inputs)

    def _shard(self, file: str) -> str:
        """Takes a shard's name, its path or URL, or an end of that which fits no other shard.

        The path of a member may follow that of an archive.
        """
        inputs = self._manifest.inputs
        names: list[str] = []
        for end in (end for end in range(len(file), 0, -1) if file[end : end + 1] in "/"):
            url = storage.shown(storage.absolute(file[:end]))
            shard, member, url = as_recorded([file[:end], file[end:], url])
            names = names or (
                [each.name + member for each in inputs if each.name == shard]
                or [each.name + member for each in inputs if each.url == url]
                or [each.name + member for each in inputs if each.url.endswith(f"/{shard}")]
            )
        file = as_recorded(file)
        # Texts from a pipeline of the user's own have a file name, but there is no such input.
        if len(names) == 1 or not inputs:
            return names[0] if names else file
        problem = "several shards are" if names else "no shard is"
        some = (names or [each.name for each in inputs])[:_MOST_NAMES]
        raise UsageError(f"{problem} named {file}; give a name such as {', '.join(some)}")

    def _with_hashes(self, hashes: set[str]) -> list[Document]:
        highs = {int(digest[:16], 16) for digest in hashes}
        return [d for d in self._provenance.documents(hash_high=highs) if d.hash in hashes]

    def _trace(self, documents: list[Document]) -> list[Trace]:
        copies = self._with_hashes({d.hash for d in documents if d.dropped == "duplicate"})
        originals = {d.hash: d for d in copies if d.dropped in (None, "not_sampled")}
        by_number = {d.document: d for d in [*documents, *originals.values()]}
        spans = defaultdict(list)
        for span in self._provenance.spans_of([n for n, d in by_number.items() if not d.dropped]):
            spans[span.document].append(span)
        return [
            self._describe(document, spans[number], originals.get(document.hash))
            for number, document in by_number.items()
        ]

    def _describe(self, document: Document, spans: list[Span], original: Document | None) -> Trace:
        layout = self._manifest.splits["train"].layout
        first = min((span.batch_idx for span in spans if span.split == "train"), default=None)
        chunk = None if first is None else layout.chunk(first // layout.batches_per_chunk)
        duplicate = document.dropped == "duplicate"
        return Trace(
            origin=document,
            spans=spans,
            first_step=None if first is None else first + 1,
            first_checkpoint=chunk.batches.stop if chunk else None,
            duplicate_of=original.document if original and duplicate else None,
        )
