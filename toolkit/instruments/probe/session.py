"""The requests that checks send to one server, and its lazily detected capabilities."""

import json
from functools import cached_property
from typing import Any, Literal, NoReturn

from pydantic import AliasChoices, Field, ValidationError

from toolkit.client.request_fields import NO_THINKING, RequestFields
from toolkit.client.responses import ResponseModel
from toolkit.errors import RequestError
from toolkit.instruments.probe.client import ProbeClient
from toolkit.instruments.probe.errors import CheckFailure, Inconclusive, Unsupported
from toolkit.instruments.probe.forcing import FORCING_METHODS, ForcingMethod
from toolkit.instruments.probe.response import ProbeResponse

ForcingStatus = Literal["applied", "rejected", "ignored", "corrupted", "unknown"]

SENTINEL_TEXT = "qz-7-vk"  # no model generates this without a constraint
BASELINE_PREFIX_LENGTH = 4  # the number of leading characters that identify the unconstrained output
COMMON_CONTROL_TOKENS = (
    "<|im_start|>", "[INST]", "<|eot_id|>", "<start_of_turn>",
    "<|im_end|>", "<|endoftext|>", "</s>", "<|end|>",
)  # fmt: skip


class ModelCard(ResponseModel):
    id: str


class ModelList(ResponseModel):
    data: list[ModelCard] = Field(min_length=1)


class TokenPiece(ResponseModel):
    id: int
    name: str | list[int] = Field(validation_alias=AliasChoices("piece", "name"))


class TokenizeResponse(ResponseModel):
    """vLLM returns parallel lists of ids and strings; llama.cpp returns a list of (id, piece) objects."""

    tokens: list[int] | list[TokenPiece] = Field(min_length=1)
    token_strs: list[str] = Field(default_factory=list)

    @property
    def ids(self) -> list[int]:
        return [token if isinstance(token, int) else token.id for token in self.tokens]

    @property
    def names(self) -> list[Any]:
        return self.token_strs or [token.name for token in self.tokens if isinstance(token, TokenPiece)]


class Session:
    def __init__(self, client: ProbeClient, model: str | None) -> None:
        self.client = client
        self._api_url, self._root_url = client.endpoint.api_url, client.endpoint.root_url
        self._response_cache: dict[str, ProbeResponse] = {}
        self._no_thinking_fields = NO_THINKING
        try:
            self.model = model or self._fetch_first_model()
            if self.chat(max_tokens=8).is_rejected:
                self._no_thinking_fields = {}
            self.baseline_response = self.chat(max_tokens=8).served()
        except (Unsupported, Inconclusive) as reason:
            raise RequestError(f"Cannot probe {self._root_url}: {str(reason).rstrip('.')}.") from None
        except CheckFailure as failure:
            raise RequestError(
                f"Cannot probe {self._root_url}: an unconstrained chat returned {failure.received}."
            ) from None

    def _fetch_first_model(self) -> str:
        response = self.client.send_request(f"{self._api_url}/models").served()
        try:
            return ModelList.model_validate(response.document).data[0].id
        except ValidationError:
            raise Unsupported("it lists no model, so pass a model name") from None

    def post(self, url: str, body: RequestFields, *, use_cache: bool = True) -> ProbeResponse:
        """Checks that send an identical request share its response, unless `use_cache` is false."""
        body = {"model": self.model, **body}
        cache_key = url + json.dumps(body, sort_keys=True)
        if not use_cache or cache_key not in self._response_cache:
            self._response_cache[cache_key] = self.client.send_request(url, body)
        return self._response_cache[cache_key]

    def chat(
        self, message: str = "Reply.", *, think: bool = False, use_cache: bool = True, **fields: Any
    ) -> ProbeResponse:
        """Send a short, greedy chat. Unless `think`, thinking is disabled if the server supports that."""
        body = {"messages": [{"role": "user", "content": message}], "temperature": 0, "max_tokens": 64}
        body |= ({} if think else self._no_thinking_fields) | fields
        return self.post(f"{self._api_url}/chat/completions", body, use_cache=use_cache)

    def complete(self, prompt: str | list[int], **fields: Any) -> ProbeResponse:
        return self.post(f"{self._api_url}/completions", {"prompt": prompt, "temperature": 0} | fields)

    # Forcing a known text

    def try_forcing(self, method: ForcingMethod) -> tuple[ForcingStatus, ProbeResponse]:
        response = self.chat(**method.build_fields(SENTINEL_TEXT))
        if response.status != 200:
            return "rejected" if response.is_rejected else "unknown", response
        if method.read(response.text) == SENTINEL_TEXT:
            return "applied", response
        if not response.text.strip() or not self._baseline_prefix.strip():
            return "unknown", response
        if response.text[:BASELINE_PREFIX_LENGTH] == self._baseline_prefix:
            return "ignored", response
        # A different prefix shows that the field had an effect only if the server is deterministic.
        is_corrupted = self._is_deterministic and not _is_truncated_sentinel(method, response)
        return "corrupted" if is_corrupted else "unknown", response

    def get_forcing_status(self, method: ForcingMethod) -> ForcingStatus:
        return self.try_forcing(method)[0]

    def _generate_baseline_prefix(self, use_cache: bool) -> str:
        """A model that always reasons needs the default `max_tokens` to reach its content."""
        has_content = len(self.baseline_response.text) >= BASELINE_PREFIX_LENGTH
        fields: RequestFields = {"max_tokens": 8} if has_content else {}
        return self.chat(use_cache=use_cache, **fields).text[:BASELINE_PREFIX_LENGTH]

    @cached_property
    def _baseline_prefix(self) -> str:
        return self._generate_baseline_prefix(use_cache=True)

    @cached_property
    def _is_deterministic(self) -> bool:
        return self._generate_baseline_prefix(use_cache=False) == self._baseline_prefix

    @cached_property
    def way(self) -> ForcingMethod:
        """The first forcing method that the server applies."""
        for method in FORCING_METHODS:
            if self.get_forcing_status(method) == "applied":
                return method
        if any(self.get_forcing_status(method) in ("corrupted", "unknown") for method in FORCING_METHODS):
            raise Inconclusive("no forcing method produces the forced text")
        raise Unsupported("the server supports no forcing method")

    def force(self, text: str, **fields: Any) -> ProbeResponse:
        """Send a chat whose output is constrained to `text`."""
        return self.chat(**self.way.build_fields(text), **fields).served()

    def force_and_verify(self, text: str, **fields: Any) -> ProbeResponse:
        """Like `force`, and raise `Inconclusive` unless the output is `text`."""
        response = self.force(text, **fields).finished()
        if self.way.read(response.text) != text:
            raise Inconclusive(f"the server did not generate the forced text {text!r}")
        return response

    # /tokenize, which is not part of OpenAI's API

    def tokenize(self, text: str) -> TokenizeResponse:
        vllm_body = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
        llama_cpp_body = {"content": text, "with_pieces": True}
        return self._try_tokenize(vllm_body) or self._try_tokenize(llama_cpp_body) or _raise_no_token_ids()

    def tokenize_chat(self, message: str) -> TokenizeResponse:
        body = {"messages": [{"role": "user", "content": message}], **self._no_thinking_fields}
        return self._try_tokenize(body) or _raise_no_token_ids()

    def _try_tokenize(self, body: RequestFields) -> TokenizeResponse | None:
        try:
            return TokenizeResponse.model_validate(self.post(f"{self._root_url}/tokenize", body).document)
        except ValidationError:
            return None

    def build_logit_bias(self, text: str) -> RequestFields:
        """Build the field that makes any model sample the last token of `text` wherever it is allowed."""
        return {"logit_bias": {str(self.tokenize(text).ids[-1]): 100}}

    def find_control_tokens(self) -> dict[str, int]:
        """Return the ids of those `COMMON_CONTROL_TOKENS` that are in the model's vocabulary."""
        tokens = self.tokenize(" ".join(COMMON_CONTROL_TOKENS))
        return {
            name: token_id
            for name, token_id in zip(tokens.names, tokens.ids, strict=False)
            if name in COMMON_CONTROL_TOKENS
        }


def _is_truncated_sentinel(method: ForcingMethod, response: ProbeResponse) -> bool:
    """Whether the output reached `max_tokens` as a prefix of the expected text, ignoring whitespace."""
    expected = SENTINEL_TEXT if method.is_plain_text else f'{{"v":"{SENTINEL_TEXT}"}}'
    return response.finish_reason == "length" and expected.startswith("".join(response.text.split()))


def _raise_no_token_ids() -> NoReturn:
    raise Unsupported("/tokenize does not return the token ids that this check needs")
