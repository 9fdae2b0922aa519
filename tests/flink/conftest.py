import os
import socket
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

CONFIGURATION = """\
rest.address: 127.0.0.1
rest.bind-address: 127.0.0.1
jobmanager.bind-host: 127.0.0.1
taskmanager.bind-host: 127.0.0.1
taskmanager.host: 127.0.0.1
taskmanager.memory.network.min: 128m
taskmanager.memory.network.max: 128m
taskmanager.memory.managed.size: 256m
"""


@pytest.fixture(scope="session")
def job_server(tmp_path_factory):
    """A job server on loopback, which starts a Flink cluster of its own for each job."""
    assert "FLINK_JARS" in os.environ, "run `make test-flink`"
    folder = tmp_path_factory.mktemp("flink")
    (folder / "flink-conf.yaml").write_text(CONFIGURATION)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    java = [
        *("java", "-Xmx2g", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"),
        *(f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in ["lang", "util", "net"]),
        *("-Djava.net.preferIPv4Stack=true", f"-Djava.io.tmpdir={folder}"),
        *("-cp", f"{os.environ['FLINK_JARS']}/*", Path(__file__).with_name("JobServer.java")),
    ]
    flags = [
        *("--job-host=127.0.0.1", f"--job-port={port}", "--artifact-port=0", "--expansion-port=-1"),
        *("--flink-master=[local]", f"--flink-conf-dir={folder}", f"--artifacts-dir={folder}/jobs"),
    ]
    with (
        open(folder / "server.log", "w") as log,
        subprocess.Popen([*java, *flags], stdout=log, stderr=log) as process,
    ):
        print("Flink logs to", log.name)
        hosts, done = set(), threading.Event()
        watcher = threading.Thread(target=note_listeners, args=(process.pid, hosts, done))
        watcher.start()
        yield f"127.0.0.1:{port}"
        done.set()
        watcher.join()
        process.kill()
    assert hosts == {"127.0.0.1"}


def note_listeners(pid, hosts, done):
    while not done.wait(0.25):
        sockets = psutil.Process(pid).net_connections("tcp")
        hosts.update(each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN)


@pytest.fixture
def flink(job_server):
    """The flags that run a job on Flink."""
    return ["--runner=FlinkRunner", f"--job_endpoint={job_server}", "--parallelism=2"]
