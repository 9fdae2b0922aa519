"""Cuts content into runs of whole lines."""

from collections.abc import Iterator

import numpy as np

from preshuffle.messages import too_long
from preshuffle.reading.records import PIECE_SIZE, Job


def count_newlines(data: bytes | bytearray) -> int:
    if len(data) < 4096:
        return data.count(b"\n")
    # Several times faster than bytes.count, and this is most of a scan after decompression.
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10))


def line_runs(steps: Iterator[bytes], job: Job) -> Iterator[tuple[int, bytes]]:
    """Yields (number of the first line, whole lines), and refuses a line over the size limit.

    A run ends at the first newline after a fixed number of bytes, wherever the steps end.
    """
    limit = job.read.max_record_size
    # With a target within the limit, only a run's last line can be too long.
    target = min(PIECE_SIZE, limit)
    held: list[bytes] = []
    size = last_line = 0
    first = 1

    def refuse_over(length: int) -> None:
        if length > limit:
            raise too_long(job.name, first + sum(map(count_newlines, held)), limit)

    for data in steps:
        while (end := data.find(b"\n", max(target - size, 0))) >= 0:
            held.append(data[:end])
            start = data.rfind(b"\n", 0, end) + 1
            refuse_over(end - start + (0 if start else last_line))
            run = b"".join([*held, b"\n"])
            held, size, last_line, data = [], 0, 0, data[end + 1 :]
            yield first, run
            first += count_newlines(run)
        held.append(data)
        size += len(data)
        start = data.rfind(b"\n") + 1
        last_line = len(data) - start + (0 if start else last_line)
        refuse_over(last_line)
    if size:
        run, held = b"".join(held), []
        yield first, run
