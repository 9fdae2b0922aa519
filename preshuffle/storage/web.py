"""Files on web servers, read over one connection that is opened again when it drops."""

import errno
import io
import re
import shutil
import tempfile
from collections.abc import Mapping
from typing import IO

import requests
import requests.adapters
import xxhash

from preshuffle.storage import faults
from preshuffle.storage.faults import Backoff, TransientError, translated
from preshuffle.storage.store import Entry, Reader, Store
from preshuffle.storage.urls import shown

_TIMEOUTS = (15, 60)
# A mistyped host should fail in seconds, but a running job can wait over a minute.
QUICK_ATTEMPTS = 5
ATTEMPTS = 10
_STEP_SIZE = 1 << 20
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(?:(\d+)|\*)")


class Web(Store):
    def __init__(self) -> None:
        # Keeps connections open, for as many threads as may fetch at once.
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))

    def get(self, url: str, headers: Mapping[str, str]) -> requests.Response:
        """Makes one request, and leaves its body to be read."""
        return self._session.get(url, headers=headers, stream=True, timeout=_TIMEOUTS)

    def open_read(self, url: str) -> IO[bytes]:
        return io.BufferedReader(Download(url, self))

    def read(self, url: str, start: int, end: int | None) -> bytes:
        if end is None or end <= start:
            return super().read(url, start, end)
        with Download(url, self, only=range(start, end)) as download:
            pieces = []
            while piece := download.read(end - download.position):
                pieces.append(piece)
            return b"".join(pieces)

    def stat(self, url: str) -> Entry:
        # Not HEAD: a signed URL is valid for one method only.
        with Download(url, self, QUICK_ATTEMPTS) as download:
            return download.entry

    def entries(self, url: str) -> dict[str, Entry]:
        return {}  # A web server cannot be listed.


class _Answer:
    """The answer to one request for the bytes from `start` on. `at` is where its body stands."""

    def __init__(self, url: str, response: requests.Response, start: int) -> None:
        self._url, self._response = url, response
        status, headers = response.status_code, response.headers
        if status not in (200, 206, 416):
            response.close()
            raise faults.status_error(url, status, headers)
        self.ranged = status != 200
        self.past_end = status == 416
        span = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        size = (span and span[2]) if self.ranged else headers.get("Content-Length")
        self.size = int(size) if size and size.isdecimal() else None
        self.at = (int(span[1]) if span and span[1] else start) if self.ranged else 0
        # An answer to a range must say where it lies, or that the file ends before it.
        if self.past_end:
            self.clear = self.size is not None and self.size <= start
        else:
            self.clear = not self.ranged or bool(span and span[1] and self.at <= start)
        self.version = headers.get("ETag") or headers.get("Last-Modified", "")
        # Without this, a dropped connection looks just like the end of the file.
        chunked = "chunked" in headers.get("Transfer-Encoding", "").lower()
        self.marks_end = chunked and not self.ranged

    def read(self, most: int) -> bytes:
        if self.past_end:
            return b""
        with translated(self._url):
            data: bytes = self._response.raw.read1(min(most, _STEP_SIZE), decode_content=False)
        self.at += len(data)
        return data

    def close(self) -> None:
        self._response.close()


class Download(Reader):
    """Reads one version of a file.

    After a drop it asks for the rest. A server without ranges or versions sends all again; what was
    read before is then compared and passed over. With `only`, just that range is asked for.
    """

    def __init__(
        self,
        url: str,
        web: Web,
        attempts: int = ATTEMPTS,
        only: range | None = None,
    ) -> None:
        super().__init__()
        self.position, self._last = (only[0], str(only[-1])) if only else (0, "")
        self._url, self._web = url, web
        self._answer: _Answer | None = None
        self._copy: IO[bytes] | None = None
        self._backoff = Backoff(attempts)
        self._size: int | None = None
        self._version = ""
        self._ranged = False
        self._doubtful_end: int | None = None
        self._seen, self._seen_hash = 0, xxhash.xxh3_64()
        while self._answer is None:
            try:
                self._connect()
            except TransientError as error:
                self._backoff.wait(error)
        self.entry: Entry = Entry(self._size or 0, self._version)

    def size(self) -> int:
        return self._copied().seek(0, io.SEEK_END) if self._size is None else self._size

    def take(self, most: int) -> bytes:
        if self._copy or (not self._ranged and self.position != self._seen):
            copy = self._copied()
            copy.seek(self.position)
            return copy.read(most)
        while self._size is None or self.position < self._size:
            try:
                if data := self._receive(most):
                    self._backoff.failures = 0
                    return data
            except TransientError as error:
                self._hang_up()
                self._backoff.wait(error)
        return b""

    def close(self) -> None:
        self._hang_up()
        if self._copy:
            self._copy.close()
        super().close()

    def _receive(self, most: int) -> bytes:
        answer = self._answer
        if answer is None or not 0 <= self.position - answer.at <= _STEP_SIZE:
            answer = self._connect()
        if answer.at < self.position:
            self._catch_up(answer)
        data = answer.read(most)
        if not data:
            self._reach_end(answer)
        elif self.position == self._seen:
            self._seen += len(data)
            self._seen_hash.update(data)
        return data

    def _connect(self) -> _Answer:
        # Without a version, only the bytes read before can show that it is still the same file.
        checkable = self._version or self._last or not self.position
        answer = self._ask(f"bytes={self.position}-{self._last}" if checkable else None)
        if not answer.clear:
            answer = self._ask(None)
        if not answer.clear:
            raise OSError(errno.EIO, "the server does not send the file", shown(self._url))
        resized = None not in (self._size, answer.size) and self._size != answer.size
        resized |= answer.size is not None and answer.size < self._seen
        if resized or (self._version and answer.version not in ("", self._version)):
            raise faults.changed(self._url)
        self._version = self._version or answer.version
        self._ranged = answer.ranged and bool(self._version or self._last)
        self._size = answer.size if self._size is None else self._size
        return answer

    def _ask(self, wanted: str | None) -> _Answer:
        self._hang_up()
        headers = {"Accept-Encoding": "identity"}
        headers |= {"Range": wanted} if wanted else {}
        with translated(self._url):
            response = self._web.get(self._url, headers)
        self._answer = _Answer(self._url, response, self.position if wanted else 0)
        return self._answer

    def _catch_up(self, answer: _Answer) -> None:
        comparable = answer.at == 0 and self.position == self._seen
        passed = xxhash.xxh3_64()
        while answer.at < self.position:
            if not (data := answer.read(self.position - answer.at)):
                raise self._dropped()
            passed.update(data)
        if comparable and passed.digest() != self._seen_hash.digest():
            raise faults.changed(self._url)

    def _reach_end(self, answer: _Answer) -> None:
        """Without a length, accepts the end of the file only if a second answer ends there too."""
        self._hang_up()
        if self._size is not None:
            raise self._dropped()
        if answer.marks_end or self._doubtful_end == self.position:
            self._size = self.position
        self._doubtful_end = self.position

    def _dropped(self) -> TransientError:
        return TransientError(errno.EIO, "the connection dropped", shown(self._url))

    def _copied(self) -> IO[bytes]:
        """Returns a temporary copy, for seeking where each seek would fetch the file anew."""
        if self._copy is None:
            self._hang_up()
            copy = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
            with Download(self._url, self._web) as again:
                if again.entry != self.entry:
                    raise faults.changed(self._url)
                shutil.copyfileobj(again, copy, _STEP_SIZE)
            self._copy = copy
        return self._copy

    def _hang_up(self) -> None:
        if self._answer:
            self._answer.close()
        self._answer = None
