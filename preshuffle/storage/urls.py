"""The spelling of paths and URLs. Nothing here touches a file or a network."""

import os
import re

_WEB_URL = re.compile(r"(https?://)(?:[^/?#]*@)?([^?#]*).*", re.DOTALL)
_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def absolute(url: str) -> str:
    """Returns the one spelling of `url` that means the same in every process."""
    if is_local(url):
        return os.path.abspath(os.path.expanduser(url.removeprefix("file://")))
    return join(url)


def join(url: str, *names: str) -> str:
    """Appends names to the path. A web URL keeps its query, which may sign a whole folder."""
    path, mark, query = url.partition("?") if is_web(url) else (url, "", "")
    return "/".join([path.rstrip("/"), *names]) + mark + query


def shown(url: str) -> str:
    """Returns `url`, or NAME=url, as it may be printed or stored: with no password or signature.

    https://me:secret@host/a.jsonl?signature=1 is shown as https://host/a.jsonl.
    """
    if is_local(url):
        return url
    return _PASSWORD.sub(r"\1@", _WEB_URL.sub(r"\1\2", url))
