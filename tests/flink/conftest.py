import pytest

from tests.flink.java import configure, job_server


@pytest.fixture(scope="session")
def flink(tmp_path_factory):
    """The flags that run a job on a Flink cluster, which a job server starts for each job."""
    folder = tmp_path_factory.mktemp("flink")
    memory = {"network.min": "128m", "network.max": "128m", "managed.size": "256m"}
    configure(folder, {f"taskmanager.memory.{name}": size for name, size in memory.items()})
    with job_server(folder, "[local]") as flags:
        yield [*flags, "--parallelism=2"]
