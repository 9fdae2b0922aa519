"""Plain text, cut into documents at blank lines, at separator lines, by line or by file."""

import functools
import re
from collections.abc import Iterator

from preshuffle.messages import too_long
from preshuffle.reading.records import RECORD_WEIGHT, Collector, Piece, ReadRequest, bad_bytes
from preshuffle.reading.streams import count_newlines, line_runs

# White space within a line, in UTF-8: ASCII's, no-break, typographic and ideographic spaces,
# and the byte order mark that `cat` leaves where two files meet.
_SPACE = rb"(?:[ \t\f\v]|\xc2\xa0|\xe2\x80[\x80-\x8a\xaf]|\xe3\x80\x80|\xef\xbb\xbf)*+"
_HINT = "set --doc-separator or --doc-boundary, or "


def pieces(steps: Iterator[bytes], request: ReadRequest) -> Iterator[Piece]:
    steps = _unix_newlines(steps)
    if request.read.doc_boundary == "file":
        yield from _whole_file(steps, request)
    elif request.read.doc_boundary == "line":
        for run in line_runs(steps, request):
            yield Piece(run.weight, request, functools.partial(_parse_lines, run.first, run.data))
    else:
        yield from _separated(steps, request)


def _unix_newlines(steps: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for data in filter(None, steps):
        rest = data.removeprefix(b"\n") if after_return else data
        after_return = data.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest


def _whole_file(steps: Iterator[bytes], request: ReadRequest) -> Iterator[Piece]:
    content = bytearray()
    for data in steps:
        content += data
        if len(content) > request.read.max_record_size:
            raise too_long(request.name, 1, request.read.max_record_size, _HINT)
    yield Piece(len(content), request, functools.partial(_add, 1, content))


def _parse_lines(first: int, run: bytes, collector: Collector) -> None:
    blank = re.compile(_SPACE).fullmatch
    for line, data in enumerate(run.split(b"\n"), first):
        if not blank(data):
            _add(line, data, collector)


def _separated(steps: Iterator[bytes], request: ReadRequest) -> Iterator[Piece]:
    # Here every line is kept with the newline before it, which the search finds quickly.
    word = re.escape((request.read.doc_separator or "").strip().encode("utf-8", "surrogateescape"))
    separator = re.compile(rb"\n" + _SPACE + word + _SPACE + rb"(?=\n|\Z)")
    up_to_last = re.compile(rb"(?s:.*)" + separator.pattern)
    held, first = bytearray(), 1

    def piece() -> Piece:
        # A document takes two lines at least.
        weight = len(held) + RECORD_WEIGHT * count_newlines(held) // 2
        return Piece(weight, request, functools.partial(_parse_separated, first, held, separator))

    for line, run, _ in line_runs(steps, request):
        lines = b"\n" + run.removesuffix(b"\n")
        if match := up_to_last.match(lines):
            done, lines = lines[: match.end()], lines[match.end() :]
            held += done
            yield piece()
            held, first = bytearray(), line + count_newlines(done)
        held += lines
        if len(held) - 1 > request.read.max_record_size:
            raise too_long(request.name, first, request.read.max_record_size, _HINT)
    if held:
        yield piece()


def _parse_separated(
    line: int, lines: bytearray, separator: re.Pattern[bytes], collector: Collector
) -> None:
    request = collector.request
    for document in separator.split(lines):
        if len(document) - 1 > request.read.max_record_size:
            raise too_long(request.name, line, request.read.max_record_size, _HINT)
        count = document.count(b"\n")
        if count < len(document):
            _add(line, document[1:], collector)
        line += count + 1


def _add(line: int, data: bytes | bytearray, collector: Collector) -> None:
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        collector.reject(
            line + data.count(b"\n", 0, error.start), bad_bytes(collector.request.read)
        )
    else:
        collector.add_text(line, text)
