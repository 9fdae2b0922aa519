import json
import os
import subprocess
import sys

import numpy as np
import pytest
import requests
import zstandard

from preshuffle import storage
from tests.corpus import COMMAND, make_texts
from tests.flink.java import free_port, serving
from tests.scale.cluster import Cluster, wait_for

DOCUMENTS = 10_000_000
SHARDS = 4


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    """A bucket in moto, which has a process of its own."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    os.environ.update(AWS_ENDPOINT_URL=url, AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b")
    command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    with serving(command, tmp_path_factory.mktemp("store") / "moto.log"):
        wait_for(lambda: requests.put(f"{url}/scale", timeout=10).ok)
        yield "s3://scale"


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, bucket):
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, bucket):
    """Short documents from three sources, in a folder and in the bucket. Some are copies."""
    folder = tmp_path_factory.mktemp("corpus")
    texts = [json.dumps(text)[1:-1] for text in make_texts(50_000, longest=16)]
    picks = np.random.default_rng(0).integers(len(texts), size=(SHARDS, DOCUMENTS // SHARDS, 2))
    for number, pairs in enumerate(picks):
        lines = (
            f'{{"text": "{texts[a]} {texts[b]}", "source": "source-{a % 3}"}}\n'
            for a, b in pairs.tolist()
        )
        (path := folder / f"{number}.jsonl.zst").write_bytes(
            zstandard.compress("".join(lines).encode())
        )
        storage.write(f"{bucket}/in/{path.name}", path.read_bytes())
    return folder


@pytest.fixture(scope="session")
def recipe(pythia):
    return ["build", f"--tokenizer={pythia}", "--source-field=source", "--dedup=exact"]


@pytest.fixture(scope="session")
def local_manifest(tmp_path_factory, corpus, recipe):
    output = tmp_path_factory.mktemp("local") / "out"
    subprocess.run([*COMMAND, *recipe, f"--input={corpus}", f"--output={output}"], check=True)
    return json.loads((output / "manifest.json").read_text())
