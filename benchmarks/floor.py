"""The floor: decompress, parse, tokenize and encode Parquet on all cores, and nothing else.

No shuffle, no checks, no file written. Usage: floor.py CORPUS TOKENIZER
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import awkward
import gigatoken
import huggingface_hub
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

DECODER = msgspec.json.Decoder(msgspec.defstruct("Line", [("text", str)]))
PARQUET = {"compression_level": 1, "use_dictionary": False, "write_statistics": False}


def start_worker(path):
    global engine
    engine = gigatoken.Tokenizer(path)


def process(shard):
    with zstandard.open(shard) as file:
        texts = [line.text for line in DECODER.decode_lines(file.read())]
    ids = awkward.to_numpy(awkward.flatten(engine.encode_batch(texts, parallel=False)))
    starts = np.arange(0, ids.size, 2049, dtype=np.int32)
    table = pa.table([pa.ListArray.from_arrays(starts, ids.astype(np.uint16))], ["token_ids"])
    pq.write_table(table, pa.MockOutputStream(), compression="zstd", **PARQUET)
    return ids.size


if __name__ == "__main__":
    file = huggingface_hub.hf_hub_download(sys.argv[2], "tokenizer.json")
    with ProcessPoolExecutor(initializer=start_worker, initargs=[file]) as workers:
        print(sum(workers.map(process, sorted(Path(sys.argv[1]).glob("*.zst")))))
