"""A reverse proxy that injects one fault into a correct server's responses."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.server.support import read_events


@dataclass
class ProxyResponse:
    """`documents` are a stream's events, or the single JSON body. A status of None drops the connection."""

    status: int | None
    documents: list
    stream: bool = False

    @property
    def choices(self):
        return [choice for document in self.documents for choice in document.get("choices", [])]

    @property
    def messages(self):
        return [choice.get("delta") or choice.get("message") or {} for choice in self.choices]

    @property
    def logprob_entries(self):
        return [entry for choice in self.choices for entry in (choice["logprobs"] or {}).get("content", [])]

    def encode(self):
        if not self.stream:
            return json.dumps(self.documents[0]).encode()
        return "".join(
            f"data: {data}\r\n\r\n" for data in [*map(json.dumps, self.documents), "[DONE]"]
        ).encode()


def build_error(status, message="injected"):
    return ProxyResponse(status, [{"error": {"message": message}}])


@contextmanager
def proxy(upstream, fault):
    """`fault(body, forward)` handles each POST; `forward(body)` sends the request upstream."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self, body):
            headers = {"authorization": self.headers.get("authorization", "none")}
            response = client.request(self.command, self.path, json=body, headers=headers)
            if response.headers["content-type"].startswith("text/event-stream"):
                return ProxyResponse(
                    200, [event for event in read_events(response) if event != "[DONE]"], stream=True
                )
            return ProxyResponse(response.status_code, [response.json()])

        def do_GET(self):
            self.write_response(self.forward(None))

        def do_POST(self):
            self.write_response(
                fault(json.loads(self.rfile.read(int(self.headers["content-length"]))), self.forward)
            )

        def write_response(self, response):
            if response.status is not None:
                self.send_response(response.status)
                self.end_headers()
                self.wfile.write(response.encode())

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 32

    client = httpx.Client(base_url=upstream, timeout=60, trust_env=False, verify=False)
    with client, Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
