"""Writes a dataset's rows, in training order, in the formats of other trainers."""
