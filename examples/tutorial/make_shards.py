"""Writes Python's standard library as four shards, in shards/."""

import json
import sysconfig
from pathlib import Path

import zstandard

paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
Path("shards").mkdir(exist_ok=True)
for number in range(4):
    with zstandard.open(f"shards/{number:02}.jsonl.zst", "w", encoding="utf-8") as shard:
        for path in paths[number::4]:
            print(json.dumps({"id": path.name, "text": path.read_text("utf-8")}), file=shard)
