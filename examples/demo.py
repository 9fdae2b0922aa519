"""Builds a dataset from Python's standard library, checks it, and shows one decoded row."""

import json
import sys
import sysconfig
from pathlib import Path

import pyarrow.parquet as pq
import tokenizers
import zstandard

import pipeline
import preshuffle

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
folder.mkdir(parents=True, exist_ok=True)

with zstandard.open(folder / "stdlib.jsonl.zst", "w", encoding="utf-8") as shard:
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if not {"site-packages", "test"} & set(path.parts):
            text = path.read_text(encoding="utf-8", errors="replace")
            print(json.dumps({"text": text}), file=shard)

settings = pipeline.Settings(
    input=folder / "stdlib.jsonl.zst",
    output=folder / "dataset",
    seq_length=256,
    batch_size=32,
    batches_per_chunk=100,
    overwrite=True,
)
pipeline.build(settings)
manifest = preshuffle.verify(folder / "dataset")
train = manifest.splits["train"]
print(f"{manifest.accounts.documents.kept} source files gave {train.batches} batches:")
print(*(f"  {folder}/dataset/{file.path}" for file in manifest.files), sep="\n")

row = pq.read_table(folder / "dataset/data/train-000100.parquet")["token_ids"][0].as_py()
tokenizer = tokenizers.Tokenizer.from_file(str(folder / "dataset/tokenizer/tokenizer.json"))
print(f"\nThe first row that a model would see:\n\n{tokenizer.decode(row, False)}")
