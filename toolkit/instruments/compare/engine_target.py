"""A Tokenglass engine as one side of a comparison."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.engine.engine import Engine
from toolkit.errors import LoadError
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
from toolkit.instruments.compare.transformers_target import load_transformers_model
from toolkit.output.records import Token, join_chunks
from toolkit.tokens import Tokenizer


class EngineTarget(Target):
    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self.name, self.tokenizer = f"Engine({engine.name})", tokenizer
        self._engine = engine

    def generate(self, prompt: Prompt | list[int], sampling: Sampling) -> Generation:
        options: dict[str, Any] = NEUTRAL_SAMPLING | {
            "top_p": 1,
            "temperature": sampling.temperature,
            "seed": sampling.seed,
            "max_tokens": sampling.max_tokens,
            "logprobs": NUM_CANDIDATE_LOGPROBS,
        }
        if isinstance(prompt, ChatPrompt):
            request = self._engine.prepare_chat(**prompt.to_fields(), **options)
        else:
            request = self._engine.prepare(prompt, reasoning_parser="none", **options)
        reply = (
            join_chunks(self._engine.chunks(request)) if sampling.stream else self._engine.run([request])[0]
        )
        return Generation(
            reply.text,
            reply.reasoning,
            [(call.name, call.arguments) for call in reply.tool_calls],
            is_truncated=reply.finish_reason == "length",
            is_streamed=sampling.stream,
            prompt_ids=list(request.prompt_ids),
            token_ids=reply.token_ids,
            top_logprobs=[_get_top_logprobs(token) for token in reply.tokens],
        )

    def score(self, ids: Sequence[int], positions: Sequence[int]) -> list[TopLogprobs]:
        reply = self._engine.generate(list(ids), max_tokens=0, prompt_logprobs=NUM_REFERENCE_LOGPROBS)
        assert reply.prompt_tokens is not None
        return [_get_top_logprobs(reply.prompt_tokens[position]) for position in positions]

    def load_weights(self) -> Any:
        if not (self._engine.revision or Path(self._engine.name).is_dir()):  # the weights have no files
            return None
        try:
            return load_transformers_model(self._engine.name, self._engine.revision)
        except LoadError:  # such as a checkpoint in Mistral's format
            return None


def _get_top_logprobs(token: Token) -> TopLogprobs:
    return {entry.id: entry.logprob for entry in (*token.top, token) if entry.logprob is not None}
