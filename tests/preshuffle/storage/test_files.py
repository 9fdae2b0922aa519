"""What holds for every store that can be written."""

import contextlib
import gc
import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from preshuffle import storage
from preshuffle.errors import DataError, UsageError
from preshuffle.reading.listing import list_files
from preshuffle.storage.bucket import REQUEST_SIZE


@pytest.fixture(params=["local", "gcs", "s3"])
def folder(request, tmp_path):
    root = tmp_path if request.param == "local" else request.getfixturevalue(request.param)
    return f"{root}/{uuid.uuid4().hex}"


@pytest.mark.parametrize("data", [b"", b"0123456789"])
def test_a_file_is_written_read_moved_and_removed(folder, data):
    first, second = f"{folder}/a/first", f"{folder}/b/second"
    storage.write(first, data[:4], memoryview(data)[4:])
    storage.move(first, second)
    assert storage.sizes(folder) == {"b/second": len(data)}
    assert (storage.exists(first), storage.exists(second)) == (False, True)
    assert storage.size(second) == len(data)
    with storage.open_read(second) as file:
        assert file.read() == data
    for start, end in [(None, None), (2, 5), (0, 99), (-3, None), (4, 4), (99, None)]:
        assert storage.read(second, start, end) == data[start:end]
    storage.remove(second)
    storage.remove(second)
    assert storage.sizes(folder) == {}


def test_a_missing_file_is_named(folder):
    for action in (storage.read, storage.size, storage.open_read):
        with pytest.raises(FileNotFoundError) as caught:
            action(f"{folder}/gone")
        assert caught.value.filename == f"{folder}/gone"
    with pytest.raises(FileNotFoundError):
        storage.move(f"{folder}/gone", f"{folder}/elsewhere")


@pytest.mark.parametrize("size", [10, REQUEST_SIZE + 10])
def test_a_failed_write_leaves_the_old_file(folder, size):
    url = f"{folder}/file"
    storage.write(url, b"old")
    with pytest.raises(KeyError), storage.open_write(url) as file:
        file.write(bytes(size))
        assert storage.read(url) == b"old"
        raise KeyError
    del file
    gc.collect()
    assert storage.sizes(folder) == {"file": 3}


def test_a_large_file_is_streamed_both_ways(folder):
    data = random.Random(0).randbytes(2**20 + 1) * 33
    storage.write(f"{folder}/large", data[:100], data[100:])
    with storage.open_read(f"{folder}/large") as file:
        assert file.seek(-8, 2) == len(data) - 8
        assert file.read() == data[-8:]
        file.seek(0)
        assert b"".join(iter(lambda: file.read(100_000), b"")) == data
    storage.remove_tree(folder)


@pytest.mark.parametrize("name", ["[ab]", "*", "a b+é%20#1"])
def test_names_are_taken_literally(folder, name):
    for each in (name, "a", f"{name}x"):
        storage.write(f"{folder}/{each}/{each}.jsonl", each.encode())
    url = f"{folder}/{name}/{name}.jsonl"
    assert storage.read(url) == name.encode()
    for given in (url, f"{folder}/{name}", f"{folder}/{name}/*.json?"):
        assert [file.url for file in list_files(given, ())] == [url]
    storage.move(url, f"{url}.moved")
    storage.remove_tree(f"{folder}/{name}")
    assert set(storage.sizes(folder)) == {"a/a.jsonl", f"{name}x/{name}x.jsonl"}


def test_create_keeps_the_first_file(folder):
    storage.create(f"{folder}/file", b"first")
    with pytest.raises(FileExistsError):
        storage.create(f"{folder}/file", b"second")
    assert storage.sizes(folder) == {"file": 5}


def test_one_of_many_racing_creators_wins(tmp_path):
    def attempt(number):
        with contextlib.suppress(FileExistsError):
            storage.create(f"{tmp_path}/file", b"%d" % number)
            return b"%d" % number

    with ThreadPoolExecutor(8) as threads:
        winners = list(filter(None, threads.map(attempt, range(32))))
    assert winners == [(tmp_path / "file").read_bytes()]


def test_checking_a_folder_leaves_nothing(folder, tmp_path):
    storage.check_writable(f"{folder}/not/yet")
    assert storage.sizes(folder) == {}
    assert not list(tmp_path.iterdir())


def test_places_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="file: Not a directory"):
        storage.check_writable(f"{tmp_path}/file/out")
    with pytest.raises(UsageError, match=r"^http://127\.0\.0\.1/out can only be read"):
        storage.check_writable("http://127.0.0.1/out?secret")
    with pytest.raises(UsageError, match="can only be read"):
        storage.check_writable("hf://datasets/a/b")
    with pytest.raises(UsageError, match="ftp:// is not supported"):
        storage.check_writable("ftp://127.0.0.1/out")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host:8/a@b.jsonl?sig=a/b@c#d", "https://host:8/a@b.jsonl"),
        ("web=http://token@host/a?sig", "web=http://host/a"),
        ("ftp://me:secret@host/a", "ftp://me@host/a"),
        ("hf://datasets/a/b@main/?.jsonl", "hf://datasets/a/b@main/?.jsonl"),
        ("/data/what?.jsonl", "/data/what?.jsonl"),
    ],
)
def test_secrets_are_not_shown(url, shown):
    assert storage.shown(url) == shown
