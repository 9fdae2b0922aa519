"""Repositories on the Hugging Face Hub: listed through its API, read as from any web server."""

import contextlib
import errno
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from preshuffle.errors import DataError
from preshuffle.storage.faults import Backoff, TransientError, translated
from preshuffle.storage.store import Entry, files_under
from preshuffle.storage.web import ATTEMPTS, QUICK_ATTEMPTS, Web

_T = TypeVar("_T")


class Hub(Web):
    def __init__(self) -> None:
        # The library reads this variable only when it is imported.
        endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
        self.fs: Any = huggingface_hub.HfFileSystem(endpoint=endpoint, skip_instance_cache=True)

    def locate(self, url: str) -> tuple[str, Mapping[str, str]]:
        place = _ask(url, lambda: self.fs.resolve_path(url), ATTEMPTS)
        if not hasattr(place, "repo_id"):
            raise OSError(errno.ENOTSUP, "only the Hub's repositories can be read", url)
        address = huggingface_hub.hf_hub_url(
            place.repo_id,
            place.path_in_repo,
            repo_type=place.repo_type,
            revision=place.revision,
            endpoint=self.fs.endpoint,
        )
        return address, build_hf_headers()

    def stat(self, url: str) -> Entry:
        self.fs.dircache.clear()
        info = _ask(url, lambda: self.fs.info(url))
        if info["type"] != "file":
            raise FileNotFoundError(errno.ENOENT, "not a file", url)
        return Entry.of(info)

    def exists(self, url: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(_ask(url, lambda: self.fs.info(url)))
        return False

    def entries(self, url: str) -> dict[str, Entry]:
        self.fs.dircache.clear()
        with contextlib.suppress(FileNotFoundError):
            folder = _ask(url, lambda: self.fs.resolve_path(url).unresolve())
            return files_under(folder, _ask(url, lambda: self.fs.find(url, detail=True)))
        return {}


def _ask(url: str, question: Callable[[], _T], attempts: int = QUICK_ATTEMPTS) -> _T:
    backoff = Backoff(attempts)
    while True:
        try:
            with translated(url):
                return _explaining(url, question)
        except TransientError as error:
            backoff.wait(error)


def _explaining(url: str, question: Callable[[], _T]) -> _T:
    try:
        return question()
    except FileNotFoundError as error:
        if isinstance(error.__cause__, RepositoryNotFoundError | RevisionNotFoundError):
            raise DataError(
                f"{url}: no such repository or revision; write hf://datasets/OWNER/NAME for a "
                "dataset, and set HF_TOKEN for a private one"
            ) from None
        raise
