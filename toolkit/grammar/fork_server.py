"""The parent's handle on a fork server: a process that imports a grammar library once and forks workers.

It is started with `subprocess`, so unlike `multiprocessing` it does not import the user's `__main__`.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from toolkit_kernels import locks
from toolkit_kernels.locks import call_with_lock

# A relative entry of `sys.path` no longer finds our packages once the working directory has changed.
_PACKAGE_ROOTS = [Path(__file__).resolve().parents[2], Path(locks.__file__).resolve().parents[1]]
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # a thread pool does not survive a fork
    "OPENBLAS_NUM_THREADS": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # or macOS aborts the child of a multithreaded process
}


class ForkServer:
    def __init__(self, backend_name: str) -> None:
        self._socket, server_socket = socket.socketpair()
        with server_socket:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "toolkit.grammar.worker", backend_name, str(os.getpid())],
                stdin=server_socket.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ
                | _ENVIRONMENT
                | {"PYTHONPATH": os.pathsep.join(map(str, [*sys.path, *_PACKAGE_ROOTS]))},
                # Its own group does not receive the terminal's Ctrl-C. Its own session would be a Linux
                # autogroup, whose niceness has no effect relative to the engine.
                process_group=0,
            )
        weakref.finalize(self, _stop_server, self.process, self._socket, os.getpid())

    def request_worker(self, worker_socket: socket.socket) -> None:
        """One system call, so threads need no lock. The handshake continues on `worker_socket`."""
        socket.send_fds(self._socket, [b"\0"], [worker_socket.fileno()])


def _stop_server(process: subprocess.Popen[bytes], control_socket: socket.socket, owner_pid: int) -> None:
    control_socket.close()
    if os.getpid() == owner_pid and process.poll() is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


_servers: dict[str, ForkServer] = {}
_lock = threading.RLock()


def get_fork_server(backend_name: str) -> ForkServer:
    """The running fork server of a backend, which is started or restarted if necessary."""

    def get_or_start_server() -> ForkServer:
        if backend_name not in _servers or _servers[backend_name].process.poll() is not None:
            _servers[backend_name] = ForkServer(backend_name)
        return _servers[backend_name]

    return call_with_lock(_lock, get_or_start_server)


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _servers.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
