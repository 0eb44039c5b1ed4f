"""An OpenAI-compatible server as one side of a comparison. It discovers what the server offers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError

from toolkit.client.errors import TransportError
from toolkit.client.http_client import HttpClient
from toolkit.client.request_fields import RequestFields
from toolkit.client.responses import ServerResponse, parse_json
from toolkit.client.sse import DONE, iter_event_data, iter_lines
from toolkit.errors import RequestError
from toolkit.instruments.compare.server_response import (
    ResponseEvent,
    ResponseReader,
    TokenIds,
    is_valid_logprob,
)
from toolkit.instruments.compare.target import (
    NEUTRAL_SAMPLING,
    NUM_CANDIDATE_LOGPROBS,
    NUM_REFERENCE_LOGPROBS,
    ChatPrompt,
    Generation,
    Prompt,
    Sampling,
    Target,
    TopLogprobs,
)
from toolkit.instruments.probe.client import MAX_ERROR_CHARACTERS, MIN_SECRET_KEY_LENGTH
from toolkit.instruments.token_view import truncate_text
from toolkit.tokens import Tokenizer

MAX_RESPONSE_BYTES = 64 * 2**20  # the prompt logprobs of the longest prompt
_ID_FIELDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
_TOKEN_IDS = TypeAdapter(TokenIds)


class ServerTarget(Target):
    """`tokenizer` is not the server's own. It identifies the tokens that the server reports as text."""

    def __init__(self, client: HttpClient, tokenizer: Tokenizer, model: str | None) -> None:
        self._client, self._endpoint = client, client.endpoint
        self.name, self.tokenizer = self._endpoint.root_url, tokenizer
        self._reader = ResponseReader(tokenizer)
        self._last_error = ""
        self._has_returned_logprobs = False
        self._first_accepted: dict[object, int] = {}  # by kind of request, an index into its alternatives
        self._model = model or self._find_model()

    def describe_rejection(self) -> str:
        return f"{self.name} answered {self._last_error}"

    def encode(self, prompt: Prompt) -> list[int] | None:
        """Tries vLLM's request, and then llama.cpp's."""
        fields = prompt.to_fields() if isinstance(prompt, ChatPrompt) else {"prompt": prompt}

        def tokenize_rendered_text() -> list[int] | None:
            text: Any = prompt
            if isinstance(prompt, ChatPrompt):
                text = self._fetch_field("apply-template", fields, "prompt")
            return self._tokenize({"content": text, "add_special": True}) if isinstance(text, str) else None

        kind = ("tokenize", *fields)
        return self._try_in_order(kind, [lambda: self._tokenize(fields), tokenize_rendered_text])

    def generate(self, prompt: Prompt | list[int], sampling: Sampling) -> Generation | None:
        body: RequestFields = {"temperature": sampling.temperature, "top_p": 1, "seed": sampling.seed}
        body["max_tokens"] = sampling.max_tokens
        if sampling.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        logprobs: RequestFields
        if isinstance(prompt, ChatPrompt):
            route, logprobs = "chat/completions", {"logprobs": True, "top_logprobs": NUM_CANDIDATE_LOGPROBS}
            body |= prompt.to_fields()
        else:
            route, logprobs = "completions", {"logprobs": NUM_CANDIDATE_LOGPROBS}
            body["prompt"] = prompt
        alternatives = [
            body | logprob_fields | extensions
            for logprob_fields in (logprobs, {})
            for extensions in (_ID_FIELDS | NEUTRAL_SAMPLING, NEUTRAL_SAMPLING, {})
        ]
        events = self._complete((type(prompt), *body), route, alternatives)
        return self._reader.read_generation(events, sampling.max_tokens, sampling.stream) if events else None

    def score(self, ids: Sequence[int], positions: Sequence[int]) -> list[TopLogprobs] | None:
        body = {"prompt": list(ids), "max_tokens": 1, "temperature": 0}
        events = self._complete("score", "completions", [body | {"prompt_logprobs": NUM_REFERENCE_LOGPROBS}])
        rows = events[0].choices[0].prompt_logprobs if events else []
        if len(rows) != len(ids):  # the server ignored the field, or modified the prompt
            self._first_accepted["score"] = 1
            return None
        return [
            {
                token_id: entry.logprob
                for token_id, entry in (rows[position] or {}).items()
                if entry.logprob is not None and is_valid_logprob(entry.logprob)
            }
            for position in positions
        ]

    def score_as_reference(self, ids: Sequence[int], positions: Sequence[int]) -> list[TopLogprobs]:
        """Without prompt logprobs, this sends one request for each position."""
        rows = self.score(ids, positions) if positions else []
        if rows is None:
            rows = [self._score_next_token(ids[:position]) for position in positions]
        return rows

    def _score_next_token(self, ids: Sequence[int]) -> TopLogprobs:
        body = {"prompt": list(ids), "max_tokens": 1, "temperature": 0}
        alternatives = [
            body | {"logprobs": count} | extensions
            for count in (NUM_REFERENCE_LOGPROBS, NUM_CANDIDATE_LOGPROBS)
            for extensions in (_ID_FIELDS, {})
        ]
        events = self._complete("next token", "completions", alternatives)
        row = self._reader.read_first_logprobs(events[0]) if events else {}
        self._has_returned_logprobs |= bool(row)
        if not self._has_returned_logprobs:
            raise RequestError(
                f"The reference must return logprobs from /v1/completions, and {self.name} does not. "
                "Pass it as the candidate."
            )
        return row  # llama.cpp omits the logprobs of a partial character

    def _find_model(self) -> str:
        status, text = self._send(f"{self._endpoint.api_url}/models", None)
        match parse_json(text):
            case {"data": [{"id": str(model)}, *_]} if status == 200:
                return model
        raise RequestError(f"{self.name} lists no model (HTTP {status}); pass the model's name.")

    def _tokenize(self, fields: RequestFields) -> list[int] | None:
        try:
            return _TOKEN_IDS.validate_python(self._fetch_field("tokenize", fields, "tokens")) or None
        except ValidationError:
            return None

    def _fetch_field(self, route: str, fields: RequestFields, key: str) -> Any:
        status, text = self._send(f"{self._endpoint.root_url}/{route}", fields, is_optional=True)
        document = parse_json(text)
        return document.get(key) if status == 200 and isinstance(document, dict) else None

    def _complete(self, kind: object, route: str, bodies: list[RequestFields]) -> list[ResponseEvent] | None:
        url = f"{self._endpoint.api_url}/{route}"
        return self._try_in_order(kind, [partial(self._fetch_events, url, body) for body in bodies])

    def _try_in_order[Result](
        self, kind: object, attempts: list[Callable[[], Result | None]]
    ) -> Result | None:
        """The first result. Later requests of this kind skip the attempts that failed before a success."""
        for index in range(self._first_accepted.get(kind, 0), len(attempts)):
            if (result := attempts[index]()) is not None:
                self._first_accepted[kind] = index
                return result
        return None

    def _fetch_events(self, url: str, body: RequestFields) -> list[ResponseEvent] | None:
        status, text = self._send(url, body)
        try:
            response = ServerResponse.parse_body(status, text)
            if response.status == 200:
                documents = [data for data in iter_event_data(iter_lines([text])) if data != DONE] or [text]
                events = [ResponseEvent.model_validate(parse_json(document)) for document in documents]
                if any(event.choices for event in events):
                    return events
            error = f"HTTP {response.status}: {response.error or 'no choices'}"
        except ValueError:
            error = f"with a body that is not an OpenAI response: {text!r}"
        self._last_error = truncate_text(self._endpoint.redact_key(error), MAX_ERROR_CHARACTERS).rstrip(".")
        return None

    def _send(self, url: str, body: RequestFields | None, is_optional: bool = False) -> tuple[int, str]:
        try:
            status, data = self._client.fetch_body(
                url, body and {"model": self._model} | body, max_bytes=MAX_RESPONSE_BYTES
            )
        except TransportError as error:
            raise RequestError(f"No response from {url}: {str(error).rstrip('.')}.") from None
        # A rate limit must not be mistaken for a rejected field. A gateway may forbid the optional routes.
        if status == 429 or (status in (401, 403) and not is_optional):
            advice = "retry later" if status == 429 else "check the API key"
            raise RequestError(f"{url} answered HTTP {status}; {advice}.")
        text = data.decode("utf-8-sig", errors="replace")
        is_secret = len(self._endpoint.api_key) >= MIN_SECRET_KEY_LENGTH
        return status, self._endpoint.redact_key(text) if is_secret else text
