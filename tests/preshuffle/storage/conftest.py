import os
import uuid

import pytest

from tests.servers import Proxy, gcs, hub, s3, web  # noqa: F401


@pytest.fixture(params=["gcs", "s3"])
def bucket(request):
    """An empty folder in each object store."""
    return f"{request.getfixturevalue(request.param)}/{uuid.uuid4().hex}"


@pytest.fixture
def proxy(bucket, monkeypatch):
    """A Proxy through which all requests for `bucket` now go."""
    variable = "STORAGE_EMULATOR_HOST" if bucket.startswith("gs") else "AWS_ENDPOINT_URL"
    with Proxy(os.environ[variable]) as server:
        monkeypatch.setenv(variable, server.url)
        yield server
