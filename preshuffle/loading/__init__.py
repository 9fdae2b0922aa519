"""Reads a finished dataset: any batch or row, and the batches of a training loop."""
