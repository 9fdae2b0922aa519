"""Reads one shard, of any format, as pieces."""

import errno
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from preshuffle import storage
from preshuffle.messages import error_at
from preshuffle.reading import delimited, json_array, jsonl, names, streams, text
from preshuffle.reading.records import Piece, ReadRequest
from preshuffle.reading.settings import ReadSettings
from preshuffle.reading.shards import Shard

_STREAMED: dict[str, Callable[[Iterator[bytes], ReadRequest], Iterator[Piece]]] = {
    "jsonl": jsonl.pieces,
    "json": json_array.pieces,
    "csv": functools.partial(delimited.pieces, usual=","),
    "tsv": functools.partial(delimited.pieces, usual="\t"),
    "text": text.pieces,
}


class ShardReader(streams.StoredBytes):
    """Iterates over a shard's pieces in file order.

    The pieces' boundaries depend only on the content and the settings, and a piece that is not
    parsed costs little, so several workers can each scan a shard and parse their share of it.
    `fields` are dotted paths whose values come with each text.
    """

    def __init__(
        self,
        shard: Shard,
        read: ReadSettings,
        fields: Sequence[str] = (),
        whole_records: bool = False,
    ) -> None:
        super().__init__()
        self._shard = shard
        self._request = ReadRequest(shard.name, read, tuple(fields), whole_records)

    def __iter__(self) -> Iterator[Piece]:
        shard = self._shard
        super().__init__()
        try:
            with storage.unchanged(shard.url, shard.listed), storage.open_read(shard.url) as file:
                yield from self._pieces(file)
        except OSError as error:
            problem = f"cannot be read ({error.strerror or type(error).__name__}); check the file"
            if error.errno == errno.ESTALE:
                problem = str(error.strerror)
            raise error_at(shard.name, None, problem) from error
        except MemoryError:
            problem = "a record does not fit in memory; make the records smaller"
            raise error_at(shard.name, None, problem) from None
        # A web server need not tell a file's size, which then stands as 0.
        if shard.size and self.bytes_read != shard.size:
            raise error_at(shard.name, None, str(storage.changed(shard.url).strerror))

    def _pieces(self, file: IO[bytes]) -> Iterator[Piece]:
        url, request = self._shard.url, self._request
        kind = names.input_format(url, request.read)
        if kind == "parquet":
            # Arrow is slow to load, and only this format needs it.
            from preshuffle.reading import parquet

            return parquet.pieces(file, self._shard.size, self, request)
        content = streams.decompress(self.read(file), request.name, names.compression(url))
        return _STREAMED[kind](
            streams.as_utf8(content, request.name, request.read.encoding), request
        )
