"""Opens whatever has rows, to read them as text: a run, a replayed dataset or a bare folder."""

import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from preshuffle import storage
from preshuffle.errors import DataError, UsageError
from preshuffle.formats.layout import SPLITS, TOKENIZER_FOLDER, Chunk, Layout, Split
from preshuffle.formats.manifest import TokenizerSpec, find_manifest
from preshuffle.formats.stages import Places, Stage, as_places, find_stages, stretches
from preshuffle.loading import dataset
from preshuffle.loading.reader import RowReader
from preshuffle.running.run import Run
from preshuffle.tokenizing.decoder import Decoder, load_decoder, named_tokenizer, shared_decoder


@dataclass(frozen=True)
class Section:
    """Batches of one shape. In a bare folder they have no `stage`, and the layout is a guess."""

    stage: Stage | None
    layout: Layout
    batches: range
    chunks: list[Chunk]
    reader: RowReader

    @property
    def uids(self) -> range:
        return self.layout.uids(self.batches)


@dataclass(frozen=True)
class StoredTokenizer:
    """A tokenizer whose file any worker can load."""

    spec: TokenizerSpec
    url: str

    def decoder(self) -> Decoder:
        return load_decoder(self.spec, self.url)


@dataclass(frozen=True)
class Opened:
    """`run` is empty for a bare folder. `named` is the tokenizer that the user gave, if any."""

    root: str
    run: list[Stage]
    named: tuple[TokenizerSpec, bytes] | None = None

    @classmethod
    def at(
        cls, path: str | os.PathLike[str], parent: Places = (), tokenizer: str | None = None
    ) -> "Opened":
        root = storage.absolute(os.fspath(path))
        manifest = find_manifest(root)
        return cls(root, find_stages(root, manifest, as_places(parent)) if manifest else []).using(
            tokenizer
        )

    def using(self, tokenizer: str | None) -> "Opened":
        if tokenizer is None:
            return self
        named, own = named_tokenizer(tokenizer), self._own
        if own and own.spec.hash != named[0].hash:
            raise UsageError(
                f"{storage.shown(self.root)} was made with the tokenizer {own.spec.name}, and "
                f"{tokenizer} is another; leave out --tokenizer"
            )
        return self if own else Opened(self.root, self.run, named)

    @property
    def _own(self) -> StoredTokenizer | None:
        spec = self.run[-1].manifest.tokenizer if self.run else None
        folder = storage.join(self.root, TOKENIZER_FOLDER)
        return StoredTokenizer(spec, storage.join(folder, spec.file)) if spec else None

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.named or self._own)

    def decoder(self) -> Decoder:
        if self.named:
            return shared_decoder(*self.named)
        if not self._own:
            self.sections("train")  # It may be no dataset at all.
            raise DataError(
                f"{storage.shown(self.root)} has no tokenizer, so its rows cannot be read as text; "
                "name the one that made them with --tokenizer (in Python, tokenizer=)"
            )
        return self._own.decoder()

    def tokenizer_for(self, run: Run) -> StoredTokenizer:
        if self._own:
            return self._own
        assert self.named
        storage.write(url := storage.join(run.scratch, self.named[0].file), self.named[1])
        return StoredTokenizer(self.named[0], url)

    def sections(self, *splits: Split) -> list[Section]:
        """Returns those of the splits that exist; without any given, of all."""
        if not self.run:
            return [each for split in splits or SPLITS for each in self._bare(split)]
        return [
            Section(s.stage, s.layout, s.batches, s.layout.chunks(), dataset.stretch_reader(s))
            for split in splits or SPLITS
            for s in stretches(self.run, split)
        ]

    def _bare(self, split: Split) -> list[Section]:
        chunk = re.compile(rf"({split}/)?{split}-[^/]*\.parquet")
        if split != "train" and not any(map(chunk.fullmatch, storage.entries(self.root))):
            return []
        (segment,) = dataset.Dataset(self.root, split)._segments.all
        reader, size = segment.reader, segment.batch_size
        layout = Layout(
            split=split,
            rows=len(segment.rows),
            row_length=max(1, int(reader.batch(segment.batches.start).lengths.max())),
            batch_size=size,
            batches_per_chunk=len(segment.batches),
            highest_id=0,
            short_rows=True,
            first_batch=segment.batches.start,
            first_uid=segment.places.start + reader.catalog.uid_shift,
        )
        chunks = []
        for each in reader.catalog.chunks:
            # A batch that lies in two files goes with the first.
            batches = range(-(-each.places.start // size), -(-each.places.stop // size))
            chunks.append(Chunk(each.file.url, batches, layout.uids(batches)))
        return [Section(None, layout, segment.batches, chunks, reader)]


class Dataset(dataset.Dataset):
    __doc__ = dataset.Dataset.__doc__

    def decode(self, ids: Any, *, tokenizer: str | None = None) -> Any:
        """Returns the text of a row's ids, or a list with the text of each of several rows.

        Special tokens are spelled out. A replayed dataset or a bare folder needs the name of its
        `tokenizer`.
        """
        decoder = Opened(self._url, self.stages).using(tokenizer).decoder()
        if len(ids) and np.ndim(ids[0]):
            return decoder.decode_rows([np.asarray(row, np.int64) for row in ids])
        return decoder.decode_rows([np.asarray(ids, np.int64)])[0]
