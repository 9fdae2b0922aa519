input: shards/
output: out/
id-field: id
seq-length: 256
batch-size: 8
batches-per-chunk: 100
dedup: exact
