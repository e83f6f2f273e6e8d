"""The part of a kubelet that serves logs, on loopback. The real API server relays to it."""

import contextlib
import ssl
import threading
import time
from collections import defaultdict
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import trustme

from tests.support import kubelet


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url, node = urlsplit(self.path), self.server
        query, pod = {key: values[0] for key, values in parse_qs(url.query).items()}, url.path.split("/")[3]
        since = datetime.fromisoformat(query.get("sinceTime", "2000-01-01T00:00:00Z"))
        self.send_response(500 if pod in node.lost else 200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        sent = 0
        while pod not in node.lost:
            last = query.get("follow") != "true" or pod in node.ended
            lines = (entry for entry in node.logs[pod] if datetime.fromisoformat(entry[0]) >= since)
            text = b"".join(f"{stamp} ".encode() * ("timestamps" in query) + line for stamp, line in lines)
            cut = node.cuts.pop(0) if node.cuts else None
            if chunk := text[sent:cut]:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            if last or cut:
                break
            sent = len(text)
            time.sleep(0.05)
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class Node(ThreadingHTTPServer):
    """Holds the log of each pod, and serves it as a kubelet does."""

    def __init__(self, kube):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.kube, self.logs, self.ended, self.lost = kube, defaultdict(list), set(), set()
        self.cuts = []
        """Each of the next responses is cut off after this many bytes."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
        self.socket = context.wrap_socket(self.socket, server_side=True)

    def write(self, pod, second, line):
        self.logs[pod].append((f"2030-01-01T00:00:{second:012.9f}Z", line))

    def end(self, pod, code, message=""):
        self.ended.add(pod)
        kubelet.end(self.kube, pod, code, message)


@contextlib.contextmanager
def serving(kube):
    """Registers the Node with the API server, and yields it."""
    with Node(kube) as node:
        threading.Thread(target=node.serve_forever, daemon=True).start()
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": node.server_port}},
        }
        kube.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}, "status": status})
        try:
            yield node
        finally:
            kube("delete", "node", "node")
            node.lost.update(node.logs)
            node.shutdown()
