"""Cuts documents into spans: runs of one document's tokens within one row."""

from typing import NamedTuple

import numpy as np

from preshuffle._arrays import Ints, expand, offsets


class Spans(NamedTuple):
    """For each span: which document, from where in it, how many tokens, and where they go."""

    item: Ints
    offset: Ints
    length: Ints
    row: Ints
    column: Ints


def whole_rows(tokens: int, stride: int, row_length: int) -> int:
    """Counts the rows in a stream: 10 tokens give 3 rows of 4 that start 3 apart."""
    return max(0, (tokens - row_length) // stride + 1)


def concatenate(lengths: Ints, first_token: int, stride: int, row_length: int) -> Spans:
    """Cuts documents that lie end to end from `first_token` of the stream on.

    Row r holds the stream's tokens from r * stride up to r * stride + row_length. With a stride
    of 3 and rows of 4, a document at tokens 2 to 4 gives two spans: its tokens 0-1 in columns
    2-3 of row 0, and its tokens 1-2 in columns 0-1 of row 1.
    """
    bounds = first_token + offsets(lengths)
    starts, ends = bounds[:-1], bounds[1:]
    first_row = np.maximum((starts - row_length) // stride + 1, 0)
    item, rank = expand((ends - 1) // stride - first_row + 1)
    row = first_row[item] + rank
    begin = np.maximum(starts[item], row * stride)
    end = np.minimum(ends[item], row * stride + row_length)
    return Spans(item, begin - starts[item], end - begin, row, begin - row * stride)
