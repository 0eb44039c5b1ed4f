"""A loopback server that sends exact bytes, including invalid HTTP."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CHUNKED_HEADERS = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


def encode_chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@contextmanager
def serve_raw(generate_response):
    """Yield the URL. `generate_response(request)` returns the byte strings to send before closing."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with suppress(ConnectionError):
                for data in generate_response(self):
                    self.wfile.write(data)

        do_GET = do_POST

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
