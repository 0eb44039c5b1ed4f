"""The soak test's requests, valid and misbehaving, and the checks on their responses."""

import json
import random
import socket
import time
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from toolkit.bench.api_clients import (
    CHAT_APIS,
    CHAT_COMPLETIONS,
    MESSAGES,
    ChatApi,
    ChatOutput,
    IncompleteResponseError,
)
from toolkit.client.endpoint import Endpoint
from toolkit.client.errors import RequestTimeoutError
from toolkit.client.http_client import HttpClient, RequestBody
from toolkit.client.request_fields import NO_THINKING, RequestFields, build_object_schema
from toolkit.client.responses import parse_json
from toolkit.client.stdlib_transport import StdlibTransport
from toolkit.engine.engine import Engine
from toolkit.protocol.endpoints import BODY_CLASS_BY_URL, COMPLETIONS_URL, COUNT_TOKENS_URL

TIMEOUT_SECONDS = 300
LOGPROB_TOLERANCE = 0.25  # for backends whose logits are not batch-invariant
SLOW_READ_BYTES = 4096  # a slow reader's receive buffer, and what it reads between delays
POST_PATHS = (*BODY_CLASS_BY_URL, COUNT_TOKENS_URL, "/tokenize", "/detokenize")
# Each "a" makes the next bitmask slower, until the request exceeds its limit of matching time.
AMBIGUOUS_RULE = 's: s s | s s s | "a"'
MATCH_LIMIT_PROBABILITY = 0.004  # that a slow grammar runs to that limit, which takes seconds of CPU time
LARGE_SCHEMA_OBJECT_COUNT = 110  # too many to compile in the server's process
INVALID_SCHEMAS: list[dict[str, Any]] = [
    {"type": "strnig"},
    {"$ref": "#/nowhere"},
    {"type": "string", "pattern": "("},
    {"type": "integer", "minimum": 2, "maximum": 1},
]


class SoakCheckError(Exception):
    """A response differs from what its request requires."""


class LoadGenerator:
    """Each `send_<kind>` method sends one request. `tag` is unique, so another request's text is detected."""

    def __init__(self, url: str, engine: Engine) -> None:
        self._endpoint = endpoint = Endpoint(url)
        self._client = HttpClient(endpoint, TIMEOUT_SECONDS, StdlibTransport())
        small_buffer = socket.SOL_SOCKET, socket.SO_RCVBUF, SLOW_READ_BYTES
        self._slow_client = HttpClient(endpoint, TIMEOUT_SECONDS, StdlibTransport([small_buffer]))
        self._engine = engine
        self._tolerance = 0 if engine.backend == "cpu" else LOGPROB_TOLERANCE
        # The prompts share prefixes of several lengths, so they share KV cache blocks.
        prompts = [f"{'Once upon a time. ' * (index % 8)}Story {index}:" for index in range(16)]
        self._references = [
            (prompt, engine.generate(prompt, temperature=0, max_tokens=24, logprobs=0).tokens)
            for prompt in prompts
        ]

    def fetch_text(
        self, path: str, body: RequestBody = None, expected_status: int = 200, read_delay: float = 0
    ) -> str:
        data, client = bytearray(), self._slow_client if read_delay else self._client
        with client.open_stream(self._endpoint.root_url + path, body) as response:
            for chunk in response.iter_raw(SLOW_READ_BYTES if read_delay else None):
                data += chunk
                time.sleep(read_delay)
        if response.status_code != expected_status:
            message = data[:200].decode(errors="replace")
            raise SoakCheckError(f"HTTP {response.status_code} instead of {expected_status}: {message}")
        return data.decode()

    def _fetch_json(self, path: str, body: RequestBody = None) -> Any:
        return json.loads(self.fetch_text(path, body))

    def _chat(self, api: ChatApi, messages: Any, rng: random.Random, **fields: Any) -> ChatOutput:
        body = api.build_body(messages, stream=rng.random() < 0.5, **fields)
        return api.parse_output(self.fetch_text(api.path, body))

    def _disconnect_early(self, path: str, body: RequestFields, rng: random.Random) -> None:
        """Disconnect before or during the response."""
        url = self._endpoint.root_url + path
        if rng.random() < 0.5:
            with self._client.open_stream(url, body | {"stream": True}) as response:
                _check_equal(response.status_code, 200)
                if byte_count := rng.randint(0, 600):
                    next(response.iter_raw(byte_count), None)
        else:
            with (
                suppress(RequestTimeoutError),
                self._client.open_stream(url, body, read_timeout=rng.random() / 20) as response,
            ):
                _check_equal(response.status_code, 200)

    def send_free_text(self, tag: str, rng: random.Random) -> None:
        """Reading another request's KV cache blocks would change the token ids or logprobs."""
        prompt, reference_tokens = rng.choice(self._references)
        max_tokens, n = rng.randint(1, 24), rng.choice([1, 1, 2])
        body = {"prompt": prompt, "temperature": 0, "max_tokens": max_tokens, "logprobs": 0, "n": n}
        choices = self._fetch_json(COMPLETIONS_URL, body | {"return_token_ids": True})["choices"]
        _check_equal([choice["index"] for choice in choices], list(range(n)))
        for choice in choices:
            for expected, token_id, logprob in zip(
                reference_tokens, choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=False
            ):
                is_same_token = token_id == expected.id
                if abs(logprob - expected.logprob) > self._tolerance or not (
                    is_same_token or self._tolerance
                ):
                    raise SoakCheckError(
                        f"token {token_id} with logprob {logprob}, "
                        f"but in isolation token {expected.id} with logprob {expected.logprob}"
                    )
                if not is_same_token:
                    break
            else:
                _check_equal(choice["token_ids"], [token.id for token in reference_tokens[:max_tokens]])

    def send_choice(self, tag: str, rng: random.Random) -> None:
        """With several choices, each is scored in a forked sequence."""
        choices = [f"{tag} 🦊 END {word}" for word in ("unseen", "not sent", "omitted")[: rng.randint(1, 3)]]
        output = self._chat(CHAT_COMPLETIONS, tag, rng, guided_choice=choices, stop=[" END"])
        _check_equal(output.text, f"{tag} 🦊")

    def send_schema(self, tag: str, rng: random.Random) -> None:
        schema = build_object_schema(tag={"const": tag}, ok={"type": "boolean"})
        _check_equal(json.loads(self._chat(rng.choice(CHAT_APIS), tag, rng, schema=schema).text)["tag"], tag)

    def send_tool_call(self, tag: str, rng: random.Random) -> None:
        function = {"name": "note", "parameters": build_object_schema(tag={"const": tag})}
        output = self._chat(rng.choice(CHAT_APIS), tag, rng, functions=[function])
        _check_equal(parse_json(output.tool_arguments), {"tag": tag})

    def send_history(self, tag: str, rng: random.Random) -> None:
        """A conversation with a shared system prompt, in a named cache scope or in none."""
        roles = ["system", *["user", "assistant"] * rng.randint(1, 3), "user"]
        messages = [{"role": role, "content": f"Turn {index}."} for index, role in enumerate(roles)]
        user = rng.choice([None, "first", "second"])
        output = self._chat(rng.choice(CHAT_APIS), messages, rng, schema={"const": tag}, user=user)
        _check_equal(json.loads(output.text), tag)

    def send_slow_reader(self, tag: str, rng: random.Random) -> None:
        api, regex = CHAT_COMPLETIONS, f"{tag} [a-z]{{24}}"
        body = api.build_body(tag, guided_regex=regex, logprobs=True, top_logprobs=20, stream=True)
        output = api.parse_output(self.fetch_text(api.path, body, read_delay=0.05))
        _check_equal(output.text.partition(" ")[0], tag)

    def send_slow_grammar(self, tag: str, rng: random.Random) -> None:
        """An ambiguous grammar, which is matched in a worker process while its sequence is paused."""
        api, draw = CHAT_COMPLETIONS, rng.random()

        def build_body(token_count: int) -> RequestFields:
            grammar = f'start: "{tag} " s\n{AMBIGUOUS_RULE}'
            return api.build_body(tag, guided_grammar=grammar, min_tokens=token_count, max_tokens=token_count)

        long_body = build_body(self._engine.max_model_len // 2)
        if draw > 0.5:
            self._disconnect_early(api.path, long_body, rng)
            return
        body = long_body if draw < MATCH_LIMIT_PROBABILITY else build_body(rng.randint(16, 28))
        try:
            output = api.parse_output(self.fetch_text(api.path, body | {"stream": True}))
            _check_equal(output.text.rstrip("a"), f"{tag} ")
        except IncompleteResponseError as error:
            if body is not long_body or "exceeded the request's limit" not in str(error):
                raise

    def send_large_schema(self, tag: str, rng: random.Random) -> None:
        """A schema that is compiled and validated in a worker process. A disconnect cancels that work."""
        definitions = {f"d{index}": {"const": f"{tag} {index}"} for index in range(LARGE_SCHEMA_OBJECT_COUNT)}
        schema = {"$defs": definitions, "anyOf": [{"$ref": f"#/$defs/{name}"} for name in definitions]}
        api = rng.choice(CHAT_APIS)
        if rng.random() < 0.5:
            _check_equal(json.loads(self._chat(api, tag, rng, schema=schema).text).partition(" ")[0], tag)
        else:
            self._disconnect_early(api.path, api.build_body(tag, schema=schema), rng)

    def send_disconnect(self, tag: str, rng: random.Random) -> None:
        """Request the rest of the context."""
        if api := rng.choice([*CHAT_APIS, None]):
            self._disconnect_early(api.path, api.build_body(tag, max_tokens=None, ignore_eos=True), rng)
        else:
            max_tokens = self._engine.max_model_len - len(tag) - 1
            body = {"prompt": tag, "max_tokens": max_tokens, "ignore_eos": True}
            self._disconnect_early(COMPLETIONS_URL, body, rng)

    def send_partial_upload(self, tag: str, rng: random.Random) -> None:
        """Disconnect within the headers or the body."""
        request = f"POST {rng.choice(POST_PATHS)} HTTP/1.1\r\nhost: soak\r\ncontent-length: 200\r\n\r\n"
        data = (request + "{" * 100).encode()
        self._send_raw(data[: rng.randint(0, len(data))])

    def _send_raw(self, data: bytes) -> None:
        url = self._endpoint.url
        try:
            with socket.create_connection((url.host, url.port), TIMEOUT_SECONDS) as connection:
                connection.sendall(data)
        except OSError as error:
            raise SoakCheckError(f"the connection failed: {error}") from None

    def send_tokenize(self, tag: str, rng: random.Random) -> None:
        text = f"{tag} 🦊" + " word" * rng.randint(0, 200)
        token_ids = self._fetch_json("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
        _check_equal(token_ids, self._engine.tokenizer.encode(text))

    def send_detokenize(self, tag: str, rng: random.Random) -> None:
        tokenizer = self._engine.tokenizer
        token_ids = [rng.randrange(len(tokenizer)) for _ in range(rng.randint(0, 200))]
        text = self._fetch_json("/detokenize", {"tokens": token_ids})["prompt"]
        _check_equal(text, tokenizer.decode(token_ids))

    def send_count_tokens(self, tag: str, rng: random.Random) -> None:
        body = MESSAGES.build_body(tag + " word" * rng.randint(0, 200))
        expected = self._engine.tokenizer.encode_chat(body["messages"], **NO_THINKING["chat_template_kwargs"])
        _check_equal(self._fetch_json(COUNT_TOKENS_URL, body)["input_tokens"], len(expected))

    def send_metadata(self, tag: str, rng: random.Random) -> None:
        """One of the GET routes."""
        path, expected_text = rng.choice(
            [
                ("/health", '"ok"'),
                ("/metrics", "tokenglass_free_blocks"),
                ("/openapi.json", COUNT_TOKENS_URL),
                ("/tokenizer_info", "chat_template"),
                ("/v1/models", "max_model_len"),
                (f"/v1/models/{quote(self._engine.name, safe='')}", "max_model_len"),
            ]
        )
        if expected_text not in self.fetch_text(path):
            raise SoakCheckError(f"{path} does not contain {expected_text}")

    def send_unknown_route(self, tag: str, rng: random.Random) -> None:
        """Each path is new, so a metric or a cache keyed by paths would grow."""
        self.fetch_text(f"{rng.choice(['', '/v1/models', MESSAGES.path])}/{tag}", expected_status=404)

    def send_bad_schema(self, tag: str, rng: random.Random) -> None:
        api = rng.choice(CHAT_APIS)
        self.fetch_text(api.path, api.build_body(tag, schema=rng.choice(INVALID_SCHEMAS)), 400)

    def send_long_prompt(self, tag: str, rng: random.Random) -> None:
        api = rng.choice(CHAT_APIS)
        self.fetch_text(api.path, api.build_body("word " * self._engine.max_model_len), 400)

    def send_broken_json(self, tag: str, rng: random.Random) -> None:
        truncated_body = json.dumps(CHAT_COMPLETIONS.build_body(tag)).encode()[: -rng.randint(1, 40)]
        self.fetch_text(rng.choice(POST_PATHS), truncated_body, 400)


def _check_equal(received: Any, expected: Any) -> None:
    if received != expected:
        raise SoakCheckError(f"{received!r} instead of {expected!r}")
