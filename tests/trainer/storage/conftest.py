import secrets

import pytest

from tests.support.s3_server import Relay, Seaweed, isolate


@pytest.fixture(scope="package")
def store(work, tmp_path_factory):
    """s3://work/in holds what pvc://work does."""
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch)
        with Seaweed(tmp_path_factory.mktemp("s3")) as store:
            store.upload(work, "in")
            yield store


@pytest.fixture
def relay(store, tmp_path, monkeypatch):
    """This process, and the ranks that it starts, reach the store through it, and have an empty cache."""
    with Relay(store) as relay:
        for name, value in (relay.env | {"DPOJOB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        yield relay


@pytest.fixture
def prefix():
    return secrets.token_hex(4)
