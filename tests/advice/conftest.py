import shutil

import pytest

from tests.support.advised_job import Job


@pytest.fixture
def job(work, tmp_path, request):
    yield (job := Job(shutil.copytree(work, tmp_path / "work", ignore=shutil.ignore_patterns("out"))))
    assert getattr(request.function, "reasons", set()) <= job.met
