import subprocess
import sys

from tests.support import SMOLLM2

SIGNAL_SCRIPT = """
import signal, sys, threading
from toolkit.commands import main, serve

def print_and_signal(message, print_status=serve.print_status):
    print_status(message)
    if message.startswith("Serving"):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()

serve.print_status = print_and_signal
sys.exit(main(["serve", sys.argv[1], "--port", "0"]))
"""


def test_sigterm_on_another_thread_stops_the_server():
    command = [sys.executable, "-c", SIGNAL_SCRIPT, SMOLLM2]
    process = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert process.returncode == 0, process.stderr
    assert "Finishing the requests in progress" in process.stderr
