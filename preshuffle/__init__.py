"""preshuffle: text shards in, the exact token batches of a training run out."""
