"""The rival: what a skilled user would write instead, with gigatoken and NumPy, all in memory.

It tokenizes on gigatoken's own threads, shuffles documents, packs, shuffles rows and writes one
Parquet file. No checks, provenance or resume. Usage: rival.py CORPUS TOKENIZER OUTPUT
"""

import sys
from pathlib import Path

import gigatoken
import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SEQ_LENGTH, BATCH_SIZE = 2048, 1024
PARQUET = {"compression_level": 1, "use_dictionary": False, "write_statistics": False}


def shuffled_stream(corpus, tokenizer, random):
    """Returns all documents end to end in a random order, each followed by token 0."""
    engine = gigatoken.Tokenizer(huggingface_hub.hf_hub_download(tokenizer, "tokenizer.json"))
    files = gigatoken.JsonlFileSource(sorted(str(path) for path in corpus.glob("*.zst")))
    lists = engine.encode_files(files).layout
    ids, bounds = np.asarray(lists.content.data), np.asarray(lists.offsets.data)
    order = random.permutation(len(bounds) - 1)
    sizes = np.diff(bounds)[order]
    stream = np.zeros(len(ids) + len(order), np.uint16)
    places = zip(np.cumsum(sizes + 1) - sizes - 1, bounds[order], sizes, strict=True)
    for target, source, size in places:
        stream[target : target + size] = ids[source : source + size]
    return stream


def batch_table(stream, batch, row_numbers):
    rows = [stream[row * SEQ_LENGTH :][: SEQ_LENGTH + 1] for row in row_numbers.tolist()]
    ends = np.arange(BATCH_SIZE + 1, dtype=np.int32) * (SEQ_LENGTH + 1)
    return pa.table(
        {
            "uid": np.arange(batch * BATCH_SIZE, (batch + 1) * BATCH_SIZE),
            "batch_idx": np.full(BATCH_SIZE, batch),
            "token_ids": pa.ListArray.from_arrays(ends, np.concatenate(rows)),
        }
    )


if __name__ == "__main__":
    random = np.random.default_rng(0)
    stream = shuffled_stream(Path(sys.argv[1]), sys.argv[2], random)
    batches = (len(stream) - 1) // SEQ_LENGTH // BATCH_SIZE
    order = random.permutation(batches * BATCH_SIZE).reshape(batches, BATCH_SIZE)
    schema = batch_table(stream, 0, order[0]).schema
    with pq.ParquetWriter(sys.argv[3], schema, compression="zstd", **PARQUET) as writer:
        for batch, row_numbers in enumerate(order):
            writer.write_table(batch_table(stream, batch, row_numbers))
    print(batches)
