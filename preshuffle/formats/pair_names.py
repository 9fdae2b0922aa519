"""The names of a pair's two files, and of the pair."""

from preshuffle import storage


def strip_suffix(path: str) -> str:
    """Returns the prefix P of the pair that is named as P, P.bin or P.idx."""
    name, mark, query = _split_query(path)
    return (name[:-4] if name.endswith((".bin", ".idx")) else name) + mark + query


def with_suffix(prefix: str, suffix: str) -> str:
    """Returns the URL of one file of a pair. A web URL keeps its query."""
    name, mark, query = _split_query(prefix)
    return name + suffix + mark + query


def _split_query(url: str) -> tuple[str, str, str]:
    return url.partition("?") if storage.is_web(url) else (url, "", "")
