"""Loaded by every Python process of a client: any host but loopback is an error, and is recorded."""

import os
import sys
from pathlib import Path


def reject_remote_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        with Path(os.environ["REJECTED_HOSTS_PATH"]).open("a", encoding="utf-8") as file:
            print(host, file=file)
        raise OSError(f"A test client may connect only to 127.0.0.1, not to {host!r}.")


sys.addaudithook(reject_remote_hosts)
