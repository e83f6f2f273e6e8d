"""A gated model, on a stand-in for the Hub that listens on loopback."""

import hashlib
import json
import os
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard, constants

from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.runtime.diagnosis import diagnose
from tests.faults.sitecustomize import before, kill
from tests.trainer.ranks import attempt

TOKEN, FIRST, SECOND = "hf_" + "g" * 30, "1" * 40, "2" * 40


class _Hub(BaseHTTPRequestHandler):
    def _answer(self):
        hub, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        if "gated" not in parts:
            return 404, {}, b""
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        hub.served.append((self.command, self.path))
        commit = next((it for it in parts if it in hub.commits), hub.main)
        files = {it.name: it.read_bytes() for it in hub.commits[commit].iterdir()}
        ids = {name: hashlib.sha1(b"blob %d\0%s" % (len(it), it)).hexdigest() for name, it in files.items()}
        if "tree" in parts:
            tree = [{"type": "file", "path": name, "size": len(it), "oid": ids[name]} for name, it in files.items()]
            return 200, {}, json.dumps(tree).encode()
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{ids[parts[-1]]}"'}, files[parts[-1]]

    def do_GET(self):
        status, headers, content = self._answer()
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    do_HEAD = do_GET


@pytest.fixture
def hub(work):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as hub:
        hub.commits, hub.main, hub.served = {FIRST: work / "model", SECOND: work / "deep"}, FIRST, []
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        hub.shutdown()


def as_in_a_pod(port, home, token, kill_at, _rank):
    """The library reads HF_ENDPOINT and HF_HOME as it loads, which here was before the fork."""
    constants.ENDPOINT = f"http://127.0.0.1:{port}"
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE, constants.HF_TOKEN_PATH = str(home / "hub"), str(home / "token")
    constants.HF_HUB_OFFLINE = False
    os.environ |= {"HF_TOKEN": token, "no_proxy": "*"}
    if kill_at:
        before(Engine, "step", kill_at, kill)


def test_token_opens_a_gated_model_whose_first_commit_holds_across_attempts(work, hub, tmp_path):
    spec = {"model": {"source": "hf://org/gated"}, "training": {"maxSteps": 2}, "checkpoint": {"everySteps": 1}}

    def go(pod, token, kill_at=None):
        return attempt(work, tmp_path, 2, partial(as_in_a_pod, hub.server_port, tmp_path / pod, token, kill_at), **spec)

    refused = go("a", "hf_another_token").failures[0]
    assert refused.reason == "BadModel" and "HTTP 401" in refused.message and "set HF_TOKEN" in refused.message

    # A Secret that was made from a file ends in a line break.
    assert any(go("b", f"{TOKEN}\n", kill_at=2).killed)
    hub.main = SECOND
    resumed = go("c", TOKEN)
    assert resumed.failures == [None, None] and "Resuming from step 1" in resumed.log()
    card = ModelCard.load(resumed.out / "model" / "README.md")
    assert card.data.base_model == "org/gated" and f"model.source: '{FIRST}'" in card.text
    weights = [path for method, path in hub.served if method == "GET" and path.endswith(".safetensors")]
    assert weights == [f"/org/gated/resolve/{FIRST}/model.safetensors"] * 2
    assert not [it for it in tmp_path.rglob("*") if it.is_file() and TOKEN.encode() in it.read_bytes()]


def test_error_that_repeats_a_secret_is_reported_without_it(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\n")
    for error in (ValueError(f"Bad header: Bearer {TOKEN}"), JobError(Reason.BAD_JUDGE, f"Bad header: Bearer {TOKEN}")):
        assert "Bad header: Bearer <HF_TOKEN>" in diagnose(error).message
