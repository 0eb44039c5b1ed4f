"""What needs a process of its own: start-up, and a server beside its client."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from toolkit.bench.contenders import BenchmarkTarget, PythonApi
from toolkit.bench.latency.measurement import Row, Settings, time_call
from toolkit.bench.remote import HttpTarget
from toolkit.bench.workloads import PERSON, build_chat_request
from toolkit.engine.engine import Engine
from toolkit.instruments.compare import compare_engines

COMMAND = (sys.executable, "-m", "toolkit")


def measure_start_up(settings: Settings) -> Iterator[Row]:
    """From the start of a process to its first byte of output."""
    with TemporaryDirectory() as directory:
        schema_path, response_path = Path(directory, "schema.json"), Path(directory, "response.json")
        schema_path.write_text(json.dumps(PERSON))
        response_path.write_text('{"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}')
        generate = ["generate", settings.model, "Hi", "--temperature", "0", "--max-tokens", "8"]
        for work, arguments in {
            "tokenglass --help": ["--help"],
            "tokenglass inspect": ["inspect", str(response_path)],
            "tokenglass generate": generate,
            "tokenglass generate --json-schema": [*generate, "--json-schema", str(schema_path)],
        }.items():
            times = [_time_first_output(arguments) for _ in range(settings.num_rounds)]
            yield Row(work, "s", {"first byte": statistics.median(times)})


def run_generate_command(model: str, messages: list[dict[str, str]], choices: list[str]) -> None:
    """Run `tokenglass generate` greedily on a system message and a user's, with `choices` in a file."""
    system_text, user_text = (message["content"] for message in messages)
    with TemporaryDirectory() as directory:
        choices_path = Path(directory, "choices.txt")
        choices_path.write_text("\n".join(choices), encoding="utf-8")
        arguments = ["generate", model, user_text, "--system", system_text, "--temperature", "0"]
        _time_first_output([*arguments, "--reasoning-parser", "none", "--choices-file", str(choices_path)])


def measure_compare(settings: Settings) -> Iterator[Row]:
    """Our server against transformers. Each is timed once, and includes loading the reference."""
    with _start_server(settings.model) as url:
        values = {
            "Python": time_call(lambda: str(compare_engines(url, settings.model))),
            "command": _time_first_output(["compare", url, settings.model]),
        }
    yield Row("compare of a server with transformers", "s", values)


def _time_first_output(arguments: list[str]) -> float:
    start_time = perf_counter()
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first_byte = process.stdout and process.stdout.read(1)
        seconds = perf_counter() - start_time
        _, errors = process.communicate()
    if not first_byte or process.returncode not in (0, 1):  # 1 is also for a report with findings
        raise RuntimeError(f"tokenglass {arguments[0]} exited with {process.returncode}: {errors.decode()}")
    return seconds


def measure_http(settings: Settings) -> Iterator[Row]:
    """The `chat` workload in alternating rounds, with `tokenglass serve` and its client on the same cores."""
    concurrency = settings.scale_size(16)

    def run_round(target: BenchmarkTarget, round_index: int) -> None:
        requests = [build_chat_request(round_index * concurrency + i) for i in range(concurrency)]
        for result in target.run_requests(requests, concurrency, stream=True):
            if result.error:
                raise RuntimeError(f"A request to {target.name} failed: {result.error}")

    with _start_server(settings.model) as url, Engine(settings.model, progress=False) as engine:
        targets: list[BenchmarkTarget] = [PythonApi(engine), HttpTarget("HTTP", url)]
        _, *rounds = ([time_call(run_round, t, i) for t in targets] for i in range(1 + settings.num_rounds))
    ratio = statistics.median(python_seconds / http_seconds for python_seconds, http_seconds in rounds)
    yield Row(f"chat at concurrency {concurrency}, HTTP over Python", "%", {"rate": 100 * ratio})


@contextmanager
def _start_server(model: str) -> Iterator[str]:
    command = [*COMMAND, "serve", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if line.startswith("Serving "):
                    yield line.split()[-1]
                    return
            raise RuntimeError(f"tokenglass serve exited: {line}")
        finally:
            process.terminate()
