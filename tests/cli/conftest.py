import pytest

from tests.support.command import Job


@pytest.fixture
def job(work, tmp_path):
    return Job(work, tmp_path)
