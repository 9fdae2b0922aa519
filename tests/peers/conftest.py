import pytest

from tests.corpus import read_rows


@pytest.fixture(scope="session")
def rows(built):
    return read_rows(built)


@pytest.fixture
def succeed(cli):
    def run(*arguments):
        status, _, error = cli(*arguments)
        assert status == 0, error

    return run
