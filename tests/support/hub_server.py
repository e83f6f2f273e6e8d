"""A stand-in for the Hugging Face Hub, on loopback."""

import contextlib
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

from dpojob_trainer.engine.engine import Engine
from tests.support.faults.sitecustomize import before, kill

TOKEN, FIRST, SECOND = "hf_" + "g" * 30, "1" * 40, "2" * 40


class HubHandler(BaseHTTPRequestHandler):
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


@contextlib.contextmanager
def serving_hub(work):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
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
