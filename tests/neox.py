"""GPT-NeoX's order and the .bin/.idx layout, slowly and in memory, in code of its own."""

import itertools
import struct
from typing import NamedTuple

import numpy as np

CODES = {"u1": 1, "i1": 2, "<i2": 3, "<i4": 4, "<i8": 5, "<u2": 8, "<u4": 9, "<u8": 10}


def write_pair(prefix, sequences, dtype="<u2", documents=None):
    """`documents` is the document index. Without it, each sequence is a document."""
    documents = list(range(len(sequences) + 1)) if documents is None else documents
    lengths = [len(sequence) for sequence in sequences]
    starts = [np.dtype(dtype).itemsize * at for at in [0, *itertools.accumulate(lengths)][:-1]]
    numbers = [1, CODES[dtype], len(lengths), len(documents), *lengths, *starts, *documents]
    layout = f"<9sQBQQ{len(lengths)}i{len(lengths)}q{len(documents)}q"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefix.with_suffix(".idx").write_bytes(struct.pack(layout, b"MMIDIDX\0\0", *numbers))
    tokens = [token for sequence in sequences for token in sequence]
    prefix.with_suffix(".bin").write_bytes(np.array(tokens, dtype).tobytes())
    return prefix


def cut_into_slices(prefix, size):
    """Replaces the .bin by slices of `size` bytes, named as EleutherAI's are."""
    data = prefix.with_suffix(".bin").read_bytes()
    prefix.with_suffix(".bin").unlink()
    last = (len(data) - 1) // size
    for number in range(last + 1):
        path = prefix.with_name(f"{prefix.name}-{number:05}-of-{last:05}.bin")
        path.write_bytes(data[number * size :][:size])


class Drawn(NamedTuple):
    doc_idx: list
    sample_idx: list
    shuffle_idx: list
    rows: list
    # For each token of each row, its place in the stream.
    places: list


def draw(sequences, samples, seq_length, seed=1234, among=None):
    """`among` are the sequences of the training split, if that is not all of them."""
    among = range(len(sequences)) if among is None else among
    epochs = 1
    while (epochs * sum(len(sequences[each]) for each in among) - 1) // seq_length < samples:
        epochs += 1
    generator = np.random.RandomState(seed)
    doc_idx = list(among) * epochs
    generator.shuffle(doc_idx)
    stream = [
        (token, [item, offset])
        for item, sequence in enumerate(doc_idx)
        for offset, token in enumerate(sequences[sequence])
    ]
    sample_idx = [[0, 0]] + [where for _, where in stream[seq_length::seq_length]]
    shuffle_idx = list(range(len(sample_idx) - 1))
    generator.shuffle(shuffle_idx)
    places = [range(k * seq_length, (k + 1) * seq_length + 1) for k in shuffle_idx]
    rows = [[stream[place][0] for place in row] for row in places]
    return Drawn(doc_idx, sample_idx, shuffle_idx, rows, places)
