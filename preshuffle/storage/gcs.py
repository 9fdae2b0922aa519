"""Google Cloud Storage."""

import logging
import os
from typing import Any

import aiohttp
from gcsfs.core import GCSFileSystem

from preshuffle.storage.bucket import Bucket
from preshuffle.storage.faults import translated
from preshuffle.storage.store import Entry


class _EmulatedFileSystem(GCSFileSystem):  # type: ignore[misc]
    async def _request(self, method: str, path: str, *args: Any, **options: Any) -> Any:
        # gcsfs sends the parts of an upload by POST. GCS accepts that, but emulators want PUT.
        if method == "POST" and "upload_id=" in path:
            method = "PUT"
        return await super()._request(method, path, *args, **options)


class GcsBucket(Bucket):
    def __init__(self, payer: str | None) -> None:
        # gcsfs logs a traceback for each error that it also raises.
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
        options = {
            "use_listings_cache": False,
            "skip_instance_cache": True,
            # By default a silent connection is waited on for ever.
            "requests_timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=120),
            "requester_pays": payer or False,
            # Sizes, ranges and checksums are those of the stored bytes.
            "session_kwargs": {
                "auto_decompress": False,
                "headers": {"Accept-Encoding": "identity"},
            },
        }
        if os.environ.get("STORAGE_EMULATOR_HOST"):
            super().__init__(_EmulatedFileSystem(token="anon", **options))
        else:
            super().__init__(GCSFileSystem(**options))

    def stat(self, url: str) -> Entry:
        # `info` would also list the bucket, which costs ten times as much.
        bucket, _, name = self.path(url).partition("/")
        with translated(url):
            if not name:
                raise FileNotFoundError
            return Entry.of(self.fs.call("GET", "b/{}/o/{}", bucket, name, json_out=True))

    def fetch(self, path: str, start: int, end: int | None) -> tuple[bytes, bool]:
        # To a client that does not accept gzip, GCS sends such an object inflated and whole.
        asked = {"Accept-Encoding": "gzip"}
        asked |= {"Range": f"bytes={start}-{end - 1 if end else ''}"} if start or end else {}
        headers, data = self.fs.call("GET", self.fs.url(path), headers=asked)
        return data, headers.get("Content-Encoding") == "gzip"

    def discard(self, file: Any) -> None:
        """GCS lets an unfinished upload expire."""
