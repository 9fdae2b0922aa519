# Pythia's shape: 143,000 steps of 1,024 rows of 2,049 tokens, a chunk for each checkpoint.
# The Pile's 30 shards are blended already, so its sources need no `repeat`.
input: pile/*.jsonl.zst
output: pile-batches/
tokenizer: EleutherAI/pythia-70m
seq-length: 2048
overlap: 1
batch-size: 1024
batches-per-chunk: 1000
steps: 143000
seed: 1234
source-field: meta.pile_set_name
