"""The latency of the instruments, through Python."""

import json
from collections.abc import Iterator
from functools import partial

from toolkit.bench.api_clients import CHAT_COMPLETIONS
from toolkit.bench.latency.inputs import create_text
from toolkit.bench.latency.measurement import Row, Settings, time_call
from toolkit.bench.latency.requests import create_client, create_stub_engine, fetch_response
from toolkit.instruments.diff import diff_tokenizers
from toolkit.instruments.grammar.trace import trace_grammar
from toolkit.instruments.inspection import inspect_response
from toolkit.server.launcher import serve
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.packaged import packaged_folder


def measure_instruments(settings: Settings) -> Iterator[Row]:
    """Each call includes its report's text. A first call is on a newly loaded tokenizer."""

    def load_packaged(name: str) -> Tokenizer:
        return load_tokenizer(packaged_folder(name))

    tekken, llama3 = load_packaged("tekken"), load_packaged("llama3")
    seconds = time_call(lambda: str(diff_tokenizers(tekken, llama3)))
    yield Row("diff of Tekken and Llama 3", "ms", {"first": 1000 * seconds})

    def run_trace(text: str) -> str:
        schema = {"type": "array", "items": {"type": "string"}}
        return str(trace_grammar(tekken, json_schema=schema, text=text))

    def create_json_text() -> str:
        return json.dumps([create_text(8) for _ in range(settings.scale_size(39))])

    text = create_json_text()
    first_milliseconds = 1000 * time_call(run_trace, text)
    values = {"first": first_milliseconds, "next": settings.measure_milliseconds(run_trace, create_json_text)}
    yield Row(f"trace of {len(tekken.encode(text)):,} tokens", "ms", values)

    with create_stub_engine() as engine, serve(engine) as server, create_client(server.url) as client:

        def run_inspect(capture: str) -> str:
            return str(inspect_response(capture, engine.tokenizer))

        for token_count in (20, settings.scale_size(2000)):
            fields = {"ignore_eos": True, "stream": True, "logprobs": True, "top_logprobs": 5, "seed": 0}
            body = CHAT_COMPLETIONS.build_body("Hi", max_tokens=token_count, return_token_ids=True) | fields
            capture = fetch_response(client, CHAT_COMPLETIONS, body)
            milliseconds = settings.measure_milliseconds(run_inspect, partial(str, capture))
            yield Row(
                f"inspect of {token_count:,} streamed tokens with logprobs", "ms", {"next": milliseconds}
            )
