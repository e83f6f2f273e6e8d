"""An OpenAI-compatible judge on loopback."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def prefers_the_longer(request):
    first, second = (len(answer) for answer in request.question["answers"].values())
    return f"A close call.\n**Verdict:** {'tie' if first == second else 'A' if first > second else 'B'}"


@contextmanager
def judge_server(reply=prefers_the_longer):
    """Serves a judge, and yields its URL and the list of requests so far.

    `reply` takes a request, and returns the judge's text or a tuple of status, headers and body.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = body["messages"][-1]["content"]
            question, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
            seen = SimpleNamespace(path=self.path, headers=self.headers, body=body, question=question, at=time.time())
            seen.earlier = [request for request in requests if request.body == body]
            requests.append(seen)
            if isinstance(said := reply(seen), str):
                said = 200, {}, json.dumps({"choices": [{"message": {"role": "assistant", "content": said}}]})
            with suppress(ConnectionError):
                self.send_response(said[0])
                for name, value in ({"Content-Length": len(said[2].encode())} | said[1]).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(said[2].encode())
                while "X-Drip" in said[1]:
                    time.sleep(0.1)
                    self.wfile.write(b" ")

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
