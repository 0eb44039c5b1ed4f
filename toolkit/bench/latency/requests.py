"""The latency of one request, through Python and each HTTP API."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

from toolkit.bench.api_clients import CHAT_APIS, CHAT_COMPLETIONS, ChatApi
from toolkit.bench.latency.commands import run_generate_command
from toolkit.bench.latency.inputs import (
    Json,
    create_choices,
    create_functions,
    create_history,
    wrap_functions,
)
from toolkit.bench.latency.measurement import Row, Settings
from toolkit.bench.workloads import DEPARTMENTS, classify
from toolkit.client.endpoint import Endpoint
from toolkit.client.http_client import HttpClient
from toolkit.client.request_fields import NO_THINKING
from toolkit.client.stdlib_transport import StdlibTransport
from toolkit.engine.engine import Engine
from toolkit.grammar.limits import MAX_TOOLS
from toolkit.models.synthetic import random_checkpoint
from toolkit.server.launcher import serve
from toolkit.tokens.packaged import packaged_tokenizer

# One narrow layer, so that a request's time is mostly that of everything around the model.
STUB_SHAPE: dict[str, Any] = {
    "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16,
    "num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 2**18,
}  # fmt: skip
TIMEOUT_SECONDS = 600


def create_stub_engine() -> Engine:
    checkpoint = random_checkpoint("Qwen3-0.6B", **STUB_SHAPE)
    return Engine(checkpoint, tokenizer=packaged_tokenizer("qwen3"), kv_cache_tokens=2**18, progress=False)


def create_client(url: str) -> HttpClient:
    return HttpClient(Endpoint(url), TIMEOUT_SECONDS, StdlibTransport())


def fetch_response(client: HttpClient, api: ChatApi, body: Json | bytes) -> str:
    status, data = client.fetch_body(client.endpoint.root_url + api.path, body, max_bytes=2**30)
    if status != 200:
        raise RuntimeError(f"{api.path} returned HTTP {status}: {data.decode():.200}")
    return data.decode()


def measure_requests(settings: Settings) -> Iterator[Row]:
    """Each request generates one token, unless it has another `max_tokens`."""
    message_count, token_count = map(settings.scale_size, (200, 1000))
    tool_count = min(settings.scale_size(128), MAX_TOOLS)
    functions = create_functions(tool_count)
    long_stream = {"max_tokens": token_count, "ignore_eos": True, "stream": True}
    cases: dict[str, Callable[[], Json]] = {
        "1 message": dict,
        f"{message_count:,} messages": lambda: {"messages": create_history(message_count)},
        "1 new tool": lambda: {"functions": create_functions(1)},
        f"{tool_count:,} new tools": lambda: {"functions": create_functions(tool_count)},
        f"{tool_count:,} repeated tools": lambda: {"functions": functions},
        f"{token_count:,} streamed tokens": lambda: long_stream,
    }

    def create_request(create_fields: Callable[[], Json]) -> Json:
        return {"messages": create_history(1), "max_tokens": 1, "temperature": 0} | create_fields()

    def create_body(api: ChatApi, create_fields: Callable[[], Json]) -> bytes:
        return json.dumps(api.build_body(**create_request(create_fields))).encode()

    with create_stub_engine() as engine, serve(engine) as server, create_client(server.url) as client:
        for work, create_fields in cases.items():
            values = {
                "Python": settings.measure_milliseconds(
                    lambda request: _run_in_python(engine, **request), partial(create_request, create_fields)
                )
            }
            for api in CHAT_APIS:
                values[api.name] = settings.measure_milliseconds(
                    partial(fetch_response, client, api), partial(create_body, api, create_fields)
                )
            yield Row(work, "ms", values)


def _run_in_python(
    engine: Engine, functions: list[Json] | None = None, stream: bool = False, **options: Any
) -> object:
    if functions:
        options |= {
            "tools": wrap_functions(functions),
            "tool_choice": "required",
            "parallel_tool_calls": False,
        }
    request = engine.prepare_chat(**options, **NO_THINKING)
    return list(engine.chunks(request)) if stream else engine.run([request])


def measure_choices(settings: Settings) -> Iterator[Row]:
    """Greedy `classify` prompts. Numbered choices are the hardest, since few can be ruled out early."""
    choice_count, indices = settings.scale_size(5000), count()
    numbered = [f"{DEPARTMENTS[index % 5]} {index // 5}" for index in range(choice_count)]
    cases: dict[str, Callable[[], list[str]]] = {
        "5 choices": lambda: DEPARTMENTS,
        f"{choice_count:,} numbered choices": lambda: numbered,
        f"{choice_count:,} new labels": lambda: create_choices(choice_count),
    }
    with (
        Engine(settings.model, progress=False) as engine,
        serve(engine) as server,
        create_client(server.url) as client,
    ):

        def run_chat(choices: list[str], fast_forward: bool = True) -> None:
            messages = classify(next(indices)).messages
            engine.chat(messages, choices=choices, temperature=0, fast_forward=fast_forward, **NO_THINKING)

        def post_chat(choices: list[str]) -> None:
            messages = classify(next(indices)).messages
            body = CHAT_COMPLETIONS.build_body(messages, guided_choice=choices, temperature=0)
            fetch_response(client, CHAT_COMPLETIONS, body)

        def run_command(choices: list[str]) -> None:
            run_generate_command(settings.model, classify(next(indices)).messages, choices)

        variants: dict[str, Callable[[list[str]], None]] = {
            "Python": run_chat,
            "HTTP": post_chat,
            "command": run_command,  # a new process, from its start to its exit
            "token by token": partial(run_chat, fast_forward=False),
        }
        for work, get_choices in cases.items():
            values = {name: settings.measure_milliseconds(run, get_choices) for name, run in variants.items()}
            yield Row(work, "ms", values)
