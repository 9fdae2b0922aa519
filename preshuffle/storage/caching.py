"""This machine's page cache: how much of a local folder's files it can keep, and filling it."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# A random read of these is a request over the network, unless the client happens to cache it.
_REMOTE = re.compile(r"nfs.*|cifs|smb.*|lustre|gpfs|beegfs|ceph|glusterfs|wekafs|9p|afs|fuse\..*")
_CGROUPS = Path("/sys/fs/cgroup")


def cache_bytes(folder: str, taken: int) -> int:
    """`taken` is about what the job's processes need themselves. A network disk gives 0."""
    if _REMOTE.fullmatch(_file_system(folder)):
        return 0
    return min([int(psutil.virtual_memory().available), *(each - taken for each in _limits())])


def load_into_cache(path: str) -> None:
    """Reads what the cache lacks of a file, and copies nothing. Only Linux can."""
    with contextlib.suppress(OSError), open(path, "rb") as file, open(os.devnull, "wb") as nowhere:
        done = 0
        while sent := os.sendfile(nowhere.fileno(), file.fileno(), done, 2**30):
            done += sent


def _file_system(folder: str) -> str:
    path = Path(os.path.realpath(folder))
    above = [
        each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)
    ]
    return str(max(reversed(above), key=lambda each: len(each.mountpoint)).fstype) if above else ""


def _limits() -> Iterator[int]:
    """Yields the memory limit of each control group that this process is in, as in a container."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = PurePosixPath(group.lstrip("/"))
            for each in own, *own.parents:
                with contextlib.suppress(OSError, ValueError):
                    yield int((_CGROUPS / controllers / each / name).read_text())
