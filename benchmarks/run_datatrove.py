"""datatrove's way to shuffled tokens: tokenize each shard, then merge.

Runs in an environment of its own. Usage: run_datatrove.py CORPUS TOKENIZER OUTPUT
"""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger

if __name__ == "__main__":
    corpus, tokenizer, output = sys.argv[1:]
    cores = len(os.sched_getaffinity(0))
    tokenize = DocumentTokenizer(
        f"{output}/tokens", tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>"
    )
    LocalPipelineExecutor(
        [JsonlReader(corpus), tokenize],
        tasks=len(os.listdir(corpus)),
        workers=cores,
        logging_dir=f"{output}/logs/tokenize",
    ).run()
    merge = DocumentTokenizerMerger(f"{output}/tokens", f"{output}/merged", save_filename="all")
    LocalPipelineExecutor([merge], logging_dir=f"{output}/logs/merge").run()
