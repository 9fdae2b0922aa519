"""Finds the input shards and turns their bytes into texts."""
