import pytest

from tests.support.online_jobs import fill


@pytest.fixture(scope="package")
def work(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("online"))
