"""Finds the store that serves a URL. A client library is imported when it is first needed."""

import functools
import os

from preshuffle._errors import UsageError
from preshuffle._storage.faults import translated
from preshuffle._storage.local import Disk
from preshuffle._storage.store import Store
from preshuffle._storage.urls import is_local, shown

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
            from preshuffle._storage.gcs import GcsBucket

            return GcsBucket()
        case "s3":
            from preshuffle._storage.s3 import S3Bucket

            return S3Bucket()
        case "http" | "https":
            from preshuffle._storage.web import Web

            return Web()
        case "hf":
            from preshuffle._storage.hub import Hub

            return Hub()
        case "memory":
            import fsspec

            from preshuffle._storage.bucket import Bucket

            return Bucket(fsspec.filesystem("memory"))
    raise UsageError(f"{scheme}:// is not supported; use a path, gs://, s3://, https:// or hf://")
