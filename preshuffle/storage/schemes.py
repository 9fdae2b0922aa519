"""Finds the store that serves a URL. A client library is imported when it is first needed."""

import functools
import os

from preshuffle.errors import UsageError
from preshuffle.storage.faults import translated
from preshuffle.storage.local import Disk
from preshuffle.storage.store import Store
from preshuffle.storage.urls import is_local, shown

_DISK = Disk()
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3"}
_ENDPOINTS = ("STORAGE_EMULATOR_HOST", "AWS_ENDPOINT_URL", "HF_ENDPOINT")


def store_for(url: str) -> Store:
    if is_local(url):
        return _DISK
    scheme = url.partition("://")[0]
    with translated(url):
        try:
            return _connect(scheme, os.getpid(), *map(os.environ.get, _ENDPOINTS))
        except ImportError as error:
            remedy = f"pip install 'preshuffle[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else error
            raise UsageError(f"{shown(url)}: {scheme}:// needs another package; {remedy}") from None


@functools.cache
def _connect(scheme: str, *_valid_for: object) -> Store:
    """Makes one client per process and endpoint, so that connections and tokens are reused."""
    match _EXTRAS.get(scheme, scheme):
        case "gcs":
            from preshuffle.storage.gcs import GcsBucket

            return GcsBucket()
        case "s3":
            from preshuffle.storage.s3 import S3Bucket

            return S3Bucket()
        case "http" | "https":
            from preshuffle.storage.web import Web

            return Web()
        case "hf":
            from preshuffle.storage.hub import Hub

            return Hub()
        case "memory":
            import fsspec

            from preshuffle.storage.bucket import Bucket

            return Bucket(fsspec.filesystem("memory"))
    raise UsageError(f"{scheme}:// is not supported; use a path, gs://, s3://, https:// or hf://")
