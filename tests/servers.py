"""Servers on 127.0.0.1 that stand in for GCS, S3, a web server and the Hugging Face Hub.

Import a fixture into a conftest.py to use it. The two stores start once per process and stay
in its environment, so that no later test, nor any process it starts, can reach a real cloud.
"""

import contextlib
import functools
import hashlib
import http.client
import http.server
import json
import logging
import os
import re
import threading
import urllib.parse
import uuid
from pathlib import Path

import pytest


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up in the middle of an answer whenever they have read enough."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _SerialServer(_Server):
    process_request = http.server.HTTPServer.process_request


@functools.cache
def _gcs_emulator():
    from gcp_storage_emulator.server import RequestHandler
    from gcp_storage_emulator.storage import Storage

    class Quiet(RequestHandler):
        def log_message(self, *_):
            pass

    # The emulator's storage is not safe for threads.
    server = _SerialServer(functools.partial(Quiet, Storage(use_memory_fs=True)))
    os.environ["STORAGE_EMULATOR_HOST"] = server.url
    return server.url


@functools.cache
def _moto():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        os.environ.pop(name, None)
    os.environ.update(
        AWS_ENDPOINT_URL=url,
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_DEFAULT_REGION="us-east-1",
    )
    return url


def _ask(server, method, path, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection(server.removeprefix("http://"))) as link:
        link.request(method, path, body, headers or {})
        answer = link.getresponse()
        return answer.status, dict(answer.headers), answer.read()


@pytest.fixture(scope="session")
def gcs():
    """The URL of an empty bucket in the GCS emulator."""
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    body, headers = json.dumps({"name": name}), {"Content-Type": "application/json"}
    assert _ask(_gcs_emulator(), "POST", "/storage/v1/b", body, headers)[0] == 200
    return f"gs://{name}"


@pytest.fixture(scope="session")
def s3():
    """The URL of an empty bucket in moto."""
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    assert _ask(_moto(), "PUT", f"/{name}")[0] == 200
    return f"s3://{name}"


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # S3 clients wait for a "100 Continue".

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append(f"{self.command} {self.path}")
        server.clients.add(self.client_address)
        server.last_headers = self.headers
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            status, headers, data = fault, {"Retry-After": "0"}, b""
        elif isinstance(fault, tuple):
            status, headers, data = fault
        else:
            status, headers, data = server.answer(self, body)
        headers = {name.title(): value for name, value in headers.items()}
        headers.pop("Transfer-Encoding", None)
        if server.lengths:
            headers.setdefault("Content-Length", len(data))
        self.send_response_only(status)
        for name, value in (headers | {"Connection": server.connection}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if fault == "drop" else data)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET


class _FaultyServer(_Server):
    """Notes each request in `requests`, and lets it take the first of `faults`.

    A fault is a status or a whole answer, "drop" to hang up halfway through the body, or None.
    """

    lengths = True
    connection = "close"

    def __init__(self):
        self.requests, self.faults, self.clients = [], [], set()
        super().__init__(_Handler)


class Proxy(_FaultyServer):
    """Stands before the server at `target`."""

    def __init__(self, target):
        self._target = target
        super().__init__()

    def answer(self, request, body):
        headers = {name: value for name, value in request.headers.items() if name != "Expect"}
        return _ask(self._target, request.command, request.path, body, headers)


class WebServer(_FaultyServer):
    """Serves `folder` at `url`. Clear `ranges`, `lengths` or `etags` for a poorer server."""

    ranges = etags = True

    def __init__(self, folder):
        self.folder = Path(folder)
        super().__init__()

    def answer(self, request, body):
        return self._file(request, urllib.parse.unquote(request.path.partition("?")[0]))

    def _file(self, request, name):
        path = self.folder / name.lstrip("/")
        if not path.is_file():
            return 404, {}, b""
        data = path.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'} if self.etags else {}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if not (asked and self.ranges):
            return 200, headers, data
        start = int(asked[1])
        if start >= len(data):
            return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
        piece = data[start : int(asked[2] or len(data)) + 1]
        headers["Content-Range"] = f"bytes {start}-{start + len(piece) - 1}/{len(data)}"
        return 206, headers, piece


class Hub(WebServer):
    """Serves `folder` as any revision of the dataset repository `REPOSITORY`."""

    REPOSITORY = "datasets/someone/corpus"

    def answer(self, request, body):
        path, _, query = request.path.partition("?")
        route = re.fullmatch(rf"(?:/api)?/{self.REPOSITORY}(?:/([\w-]+)/[^/]+/?(.*))?", path)
        if path.startswith("/cdn/"):
            return self._file(request, urllib.parse.unquote(path.removeprefix("/cdn/")))
        if not route:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        place = self.folder / urllib.parse.unquote(route[2] or "")
        match route[1]:
            case "resolve":
                return 302, {"Location": f"/cdn/{route[2]}"}, b""
            case "tree" if place.is_dir():
                found = place.glob("**/*" if "recursive=true" in query.lower() else "*")
            case "tree":
                return 404, {"X-Error-Code": "EntryNotFound"}, b""
            case "paths-info":
                names = urllib.parse.parse_qs(body.decode())["paths"]
                found = filter(Path.exists, (self.folder / name for name in names))
            case _:
                return 200, {}, b'{"id": "someone/corpus"}'
        return 200, {}, json.dumps([self._entry(each) for each in sorted(found)]).encode()

    def _entry(self, path):
        data = path.read_bytes() if path.is_file() else b""
        return {
            "type": "file" if path.is_file() else "directory",
            "path": str(path.relative_to(self.folder)),
            "size": len(data),
            "oid": hashlib.sha1(data).hexdigest(),
        }


@pytest.fixture
def web(tmp_path):
    """A WebServer for tmp_path."""
    with WebServer(tmp_path) as server:
        yield server


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub for tmp_path, which hf:// URLs now lead to."""
    with Hub(tmp_path) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield server
