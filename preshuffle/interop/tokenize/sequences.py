"""The tokenize step, for documents that may be several sequences or have their words marked."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from preshuffle.arrays import Ints, Tokens, as_lists, column, from_lists, offsets
from preshuffle.building.lots import Lot
from preshuffle.building.tokenize import Tokenized, tokenize_task
from preshuffle.interop.tokenize.job import PairJob
from preshuffle.interop.tokenize.segments import cut_document, find_words, load_vocabulary
from preshuffle.running.tasks import Task

# A column of the block's index: the lengths of each record's sequences.
_SEQUENCES = "sequences"


def tokenize_sequences(job: PairJob, task: Task) -> Iterator[Tokenized]:
    return tokenize_task(job, task, Lot if job.pairs.takes_text_as_it_is else _SegmentedLot)


def sequence_lengths(documents: pa.Table) -> tuple[Tokens, Ints]:
    """Returns the lengths of the sequences of some index rows, and how many each row has."""
    if _SEQUENCES in documents.column_names:
        return from_lists(documents[_SEQUENCES])
    return column(documents, "length"), np.ones(len(documents), np.int64)


class _SegmentedLot(Lot):
    _job: PairJob

    def encode(self) -> tuple[Tokens, pa.Table]:
        tokens, index = super().encode()
        lengths, counts = self._lengths, self._counts[self._counts > 0]
        bounds = offsets(counts)
        lengths[bounds[:-1]] += len(self._job.tokenizer.prefix)
        lengths[bounds[1:] - 1] += len(self._job.tokenizer.suffix)
        per_record = np.zeros(len(index), np.int64)
        per_record[column(index, "length") > 0] = counts
        return tokens, index.append_column(_SEQUENCES, as_lists(lengths, per_record))

    def _ids(self, texts: list[bytes]) -> tuple[Tokens, Ints]:
        settings = self._job.pairs
        documents = [cut_document(text.decode(), settings) for text in texts]
        sentences = list(itertools.chain.from_iterable(documents))
        if settings.cn_whole_word_segment:
            ids, lengths = self._marked_ids(sentences)
        else:
            ids, lengths = super()._ids([sentence.encode() for sentence in sentences])
        bounds = offsets(np.array([len(each) for each in documents], np.int64))
        # A sentence without tokens is no sequence.
        self._lengths = lengths[lengths > 0].astype(np.int64)
        self._counts = np.diff(offsets(lengths > 0)[bounds])
        return ids, np.diff(offsets(lengths)[bounds])

    def _marked_ids(self, sentences: list[str]) -> tuple[Tokens, Ints]:
        words = [find_words(sentence, self._job.pairs) for sentence in sentences]
        ids, lengths = super()._ids(["".join(each).encode() for each in words])
        vocabulary = load_vocabulary(self._job.tokenizer, self._job.tokenizer_url)
        marked: list[int] = []
        for each, length in zip(words, lengths.tolist(), strict=True):
            # A line break may cling to a word of text that came segmented.
            known = set(map(str.strip, each))
            marked += vocabulary.mark(ids[len(marked) :][:length].tolist(), known)
        return np.array(marked, ids.dtype), lengths
