import pytest

from tests.support.tracker_files import isolate
from tests.support.wandb_server import WandbServer


@pytest.fixture
def wandb_server(monkeypatch, tmp_path):
    (home := tmp_path / "home").mkdir()
    with WandbServer() as server:
        isolate(monkeypatch, home, server)
        yield server
