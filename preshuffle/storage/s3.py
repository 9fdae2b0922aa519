"""Amazon S3, and the stores that speak its protocol."""

import errno

import botocore.session  # type: ignore[import-untyped]
from s3fs import S3FileSystem

from preshuffle.storage.bucket import Bucket
from preshuffle.storage.faults import translated

_KEYS_PER_DELETE = 1000


class S3Bucket(Bucket):
    def __init__(self, payer: str | None) -> None:
        super().__init__(
            S3FileSystem(
                # Public buckets can be read with no credentials, but only by unsigned requests.
                anon=botocore.session.get_session().get_credentials() is None,
                # With more, each read first asks for the size, and its pieces may mix two versions.
                max_concurrency=1,
                requester_pays=bool(payer),
                use_listings_cache=False,
                skip_instance_cache=True,
                config_kwargs={"read_timeout": 120, "retries": {"mode": "standard"}},
            )
        )

    def remove_tree(self, url: str) -> None:
        bucket, _, prefix = f"{self.path(url)}/".partition("/")
        keys = [{"Key": prefix + name} for name in self.entries(url)]
        for first in range(0, len(keys), _KEYS_PER_DELETE):
            request = {"Objects": keys[first : first + _KEYS_PER_DELETE], "Quiet": True}
            with translated(url):
                answer = self.fs.call_s3("delete_objects", Bucket=bucket, Delete=request)
            if failures := answer.get("Errors"):
                raise OSError(errno.EIO, f"cannot be removed ({failures[0].get('Code')})", url)
