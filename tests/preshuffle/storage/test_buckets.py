"""The requests that object stores get, and what comes of their faults."""

import subprocess
import sys

import pytest

from preshuffle import storage
from preshuffle.errors import DataError
from preshuffle.reading.listing import list_files
from preshuffle.storage.bucket import REQUEST_SIZE


def test_many_small_writes_and_reads_share_requests(bucket, proxy):
    storage.write(f"{bucket}/file", *[b"row\n"] * 10_000)
    assert len(proxy.requests) == 1
    with storage.open_read(f"{bucket}/file") as file:
        assert sum(1 for _ in file) == 10_000
    assert len(proxy.requests) == 3
    assert len(storage.read(f"{bucket}/file")) == 40_000
    assert len(proxy.requests) == 4


def test_a_tree_is_removed_with_no_request_to_spare(bucket, proxy):
    for number in range(20):
        storage.write(f"{bucket}/{number}/file", b"x")
    proxy.requests.clear()
    storage.remove_tree(bucket)
    assert len(proxy.requests) == (2 if bucket.startswith("s3") else 21)
    assert storage.sizes(bucket) == {}


def test_passing_faults_are_retried_quietly(bucket, proxy, caplog):
    proxy.faults = [503]
    storage.write(f"{bucket}/file", b"content")
    proxy.faults = ["drop"]
    assert storage.read(f"{bucket}/file") == b"content"
    assert len(proxy.requests) == 4
    assert not caplog.records


def test_an_object_replaced_while_it_is_read_is_noticed(bucket):
    storage.write(f"{bucket}/file", bytes(2 << 20))
    with storage.open_read(f"{bucket}/file") as file:
        file.seek(10)
        file.read(10)
        storage.write(f"{bucket}/file", b"x" * (2 << 20))
        with pytest.raises(OSError, match="changed while"):
            file.read()


def test_a_refused_part_leaves_no_object(bucket, proxy):
    proxy.faults = [None, 403]
    with pytest.raises(PermissionError):
        storage.write(f"{bucket}/file", bytes(REQUEST_SIZE + 1))
    assert storage.sizes(bucket) == {}


def test_create_leaves_the_decision_to_the_store(bucket, proxy):
    storage.create(f"{bucket}/first", b"x")
    assert "ifGenerationMatch=0" in proxy.requests[-1] or proxy.last_headers["If-None-Match"] == "*"
    # Another writer comes between the look and the write.
    proxy.faults = [None] * (len(proxy.requests) - 1) + [412]
    with pytest.raises(FileExistsError):
        storage.create(f"{bucket}/other", b"x")


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_create_works_where_conditions_are_not_implemented(bucket, proxy):
    proxy.faults = [None, None, 501]
    storage.create(f"{bucket}/file", b"x")
    assert storage.read(f"{bucket}/file") == b"x"


@pytest.mark.parametrize("status", [401, 403])
def test_refused_permission_is_one_line(bucket, proxy, caplog, status):
    proxy.faults = [status] * 20
    with pytest.raises(DataError, match=r"^cannot write to .*permission refused.*rights$"):
        storage.check_writable(bucket)
    with pytest.raises(DataError, match=r"^.*permission refused.*credentials$"):
        list_files(bucket, ())
    with pytest.raises(PermissionError):
        storage.exists(f"{bucket}/file")
    assert not caplog.records


def test_a_missing_bucket_is_one_line(bucket):
    with pytest.raises(DataError, match=r"^cannot write to .*no such bucket.*$"):
        storage.check_writable(f"{bucket[:5]}missing/out")


def test_a_missing_library_names_its_extra(s3):
    code = (
        "import sys; sys.modules.update(gcsfs=None, s3fs=None, fsspec=None);"
        "from preshuffle import storage; storage.read(sys.executable, 0, 1);"
        "storage.read('s3://bucket/file')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.endswith("pip install 'preshuffle[s3]'\n")
