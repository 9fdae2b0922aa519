"""The dataset on disk: file names, Parquet chunks and the manifest."""
