"""The interface of one side of a comparison, and the values that it exchanges."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from toolkit.tokens import Tokenizer

TopLogprobs = dict[int, float]  # by token id, for one position

NUM_CANDIDATE_LOGPROBS = 5  # the most that OpenAI's completions API returns
NUM_REFERENCE_LOGPROBS = 20
# A model's or a server's default for one of these would otherwise look like a sampler fault.
NEUTRAL_SAMPLING: dict[str, Any] = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}


@dataclass(frozen=True)
class ChatPrompt:
    messages: list[Any]
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def to_fields(self) -> dict[str, Any]:
        fields = {
            "messages": self.messages,
            "tools": self.tools,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return {name: value for name, value in fields.items() if value}


Prompt = ChatPrompt | str  # a string is a raw prompt


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0
    seed: int = 0
    stream: bool = False


@dataclass(frozen=True)
class Generation:
    """One output. A field is None or empty if the target does not report it."""

    text: str
    reasoning: str = ""
    tool_calls: Sequence[tuple[str, str]] = ()  # each name and its arguments
    is_truncated: bool = False  # by max_tokens
    is_streamed: bool = False
    prompt_ids: list[int] | None = None
    prompt_token_count: int | None = None
    token_ids: list[int] | None = None
    has_all_token_ids: bool = True  # False if `token_ids` is only a prefix
    token_count: int | None = None  # the number of sampled tokens, without EOS
    top_logprobs: Sequence[TopLogprobs] = ()  # for each of `token_ids`


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt | list[int]) -> list[int]:
    if isinstance(prompt, ChatPrompt):
        return tokenizer.encode_chat(prompt.messages, prompt.tools, **prompt.chat_template_kwargs)
    return tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt


class Target(ABC):
    """An engine, a model or a server. A method returns None if the target does not offer its result."""

    name: str
    tokenizer: Tokenizer

    def encode(self, prompt: Prompt) -> list[int] | None:
        return encode_prompt(self.tokenizer, prompt)

    def encode_as_reference(self, prompt: Prompt) -> list[int]:
        return self.encode(prompt) or encode_prompt(self.tokenizer, prompt)

    @abstractmethod
    def generate(self, prompt: Prompt | list[int], sampling: Sampling) -> Generation | None:
        """Generate with every sampling option but the temperature disabled."""

    @abstractmethod
    def score(self, ids: Sequence[int], positions: Sequence[int]) -> list[TopLogprobs] | None:
        """The top logprobs of the token at each position, which is at least 1, from one prefill."""

    def score_as_reference(self, ids: Sequence[int], positions: Sequence[int]) -> list[TopLogprobs]:
        """Like `score`, but a target without prompt logprobs uses a slower method or raises."""
        rows = self.score(ids, positions)
        assert rows is not None
        return rows

    def describe_rejection(self) -> str:
        """Why the last call returned None."""
        return f"{self.name} rejected the request"

    def load_weights(self) -> Any:
        """The same weights as a new transformers model, or None if they have no local files."""
        return None
