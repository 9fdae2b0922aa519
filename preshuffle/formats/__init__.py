"""The dataset on disk: file names, Parquet chunks and the manifest."""

# A batch is one row group, which readers hold in memory and index with 32 bits.
LARGEST_BATCH_TOKENS = 2**28
