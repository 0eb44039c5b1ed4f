"""The engine's public API: the methods that prepare a request, run it and return its result."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack, overload

import numpy as np
import torch
from numpy.typing import NDArray

from toolkit.engine.base_engine import BaseEngine, Replies, assemble_replies
from toolkit.engine.candidate_scoring import score_candidates
from toolkit.engine.input_processor import Messages, Prompt
from toolkit.engine.options import OptionKwargs
from toolkit.engine.request import Request
from toolkit.engine.submission import aiter_chunks
from toolkit.errors import RequestError
from toolkit.output.records import Chunk, Reply

if TYPE_CHECKING:
    import pandas as pd


class Engine(BaseEngine):
    """A loaded model that serves concurrent requests with continuous batching.

    Every method is safe to call from any thread. The methods that generate take the fields of `Options` as
    keyword arguments. Their return type `Replies` is one `Reply`, or a list of `n` if `n` is above 1.

    Args:
        model: A hub id, a directory, a PEFT LoRA adapter or a loaded transformers model.
        **settings: The fields of `EngineConfig`.

    Attributes:
        name: The hub id or directory that the model was loaded from.
        revision: The hash of the hub commit that was loaded, or None for a directory.
        backend: The selected backend: "triton", "cpu", "torch" or "transformers".
        max_model_len: The maximum number of tokens in a prompt and its reply together.
        tokenizer: The model's `Tokenizer`.
        table: The tokenizer's `TokenTable`, padded to the width of the logits.
        config: The model's architecture, read from its config file.
        engine_config: The `EngineConfig` that holds `settings`.

    Example:
        with tk.Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
            print(engine.chat("Name a colour.", max_tokens=8).text)
    """

    @overload
    def chat(self, messages: Messages, **options: Unpack[OptionKwargs]) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, n: int | None, **options: Unpack[OptionKwargs]) -> Replies: ...
    def chat(self, messages: Messages, *, n: int | None = None, **options: Unpack[OptionKwargs]) -> Replies:
        """Reply to a user's text, or to a list of messages in OpenAI's format.

        Example:
            engine.chat("Is the sky blue?", choices=["yes", "no"]).text
        """
        return self.run([self.prepare_chat(messages, n=n, **options)])[0]

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[OptionKwargs]) -> Reply: ...
    @overload
    def generate(self, prompt: Prompt, *, n: int | None, **options: Unpack[OptionKwargs]) -> Replies: ...
    def generate(self, prompt: Prompt, *, n: int | None = None, **options: Unpack[OptionKwargs]) -> Replies:
        """Continue a raw prompt, given as text or token ids.

        Example:
            engine.generate("The capital of France is", temperature=0, max_tokens=1).text
        """
        return self.run([self.prepare(prompt, n=n, **options)])[0]

    @overload
    def chat_batch(
        self, conversations: Iterable[Messages], **options: Unpack[OptionKwargs]
    ) -> list[Reply]: ...
    @overload
    def chat_batch(
        self, conversations: Iterable[Messages], *, n: int | None, **options: Unpack[OptionKwargs]
    ) -> list[Replies]: ...
    def chat_batch(
        self, conversations: Iterable[Messages], *, n: int | None = None, **options: Unpack[OptionKwargs]
    ) -> list[Reply] | list[Replies]:
        """Reply to each conversation, in order. All are validated before any runs.

        Example:
            engine.chat_batch(["I loved it.", "It was awful."], choices=["positive", "negative"])
        """
        return self.run(_prepare_batch(partial(self.prepare_chat, n=n, **options), conversations))

    @overload
    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[OptionKwargs]) -> list[Reply]: ...
    @overload
    def generate_batch(
        self, prompts: Iterable[Prompt], *, n: int | None, **options: Unpack[OptionKwargs]
    ) -> list[Replies]: ...
    def generate_batch(
        self, prompts: Iterable[Prompt], *, n: int | None = None, **options: Unpack[OptionKwargs]
    ) -> list[Reply] | list[Replies]:
        """Continue each raw prompt, in order. All are validated before any runs.

        Example:
            engine.generate_batch(["One, two,", "Red, green,"], max_tokens=4)
        """
        return self.run(_prepare_batch(partial(self.prepare, n=n, **options), prompts))

    def stream(
        self, messages: Messages, *, n: int | None = None, **options: Unpack[OptionKwargs]
    ) -> Iterator[Chunk]:
        """Stream the reply to a chat. Closing the iterator cancels the request.

        Example:
            for chunk in engine.stream("Count to five.", max_tokens=12):
                print(chunk.text, end="")
        """
        return self.chunks(self.prepare_chat(messages, n=n, **options))

    @overload
    async def achat(self, messages: Messages, **options: Unpack[OptionKwargs]) -> Reply: ...
    @overload
    async def achat(
        self, messages: Messages, *, n: int | None, **options: Unpack[OptionKwargs]
    ) -> Replies: ...
    async def achat(
        self, messages: Messages, *, n: int | None = None, **options: Unpack[OptionKwargs]
    ) -> Replies:
        """Like `chat`, without blocking the event loop. Cancelling the task cancels the request.

        Example:
            import asyncio
            reply = asyncio.run(engine.achat("Name a colour.", max_tokens=4))
        """
        request = await asyncio.to_thread(partial(self.prepare_chat, messages, n=n, **options))
        chunks = [chunk async for chunk in aiter_chunks(self._thread, request, is_streamed=False)]
        return assemble_replies(request, chunks)

    async def astream(
        self, messages: Messages, *, n: int | None = None, **options: Unpack[OptionKwargs]
    ) -> AsyncGenerator[Chunk, None]:
        """Like `stream`, without blocking the event loop.

        Closing or dropping the iterator cancels the request.

        Example:
            import asyncio

            async def print_reply():
                async for chunk in engine.astream("Count to five.", max_tokens=4):
                    print(chunk.text, end="")

            asyncio.run(print_reply())
        """
        request = await asyncio.to_thread(partial(self.prepare_chat, messages, n=n, **options))
        async with aclosing(aiter_chunks(self._thread, request, is_streamed=True)) as chunks:
            async for chunk in chunks:
                yield chunk

    def score_candidates(
        self,
        prompt: Prompt | Messages,
        candidates: Sequence[str],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> "pd.DataFrame":
        """Compute the logprob of each of up to 10,000 candidate texts after a prompt.

        Args:
            prompt: A raw prompt, as text or token ids, or a list of messages.
            candidates: The texts to score. Each is tokenized on its own.
            chat_template_kwargs: Variables for the chat template, if `prompt` is a list of messages.

        Returns:
            A DataFrame in the order of `candidates`. Its columns are `candidate`, `logprob` (the sum of its
            tokens' raw logprobs, without EOS), `token_count` and `probability` (the softmax of `logprob` over
            the candidates).

        Example:
            scores = engine.score_candidates("The capital of France is", [" Paris", " Rome"])
            assert scores.probability[0] > 0.9
        """
        return score_candidates(self, prompt, candidates, chat_template_kwargs)

    def logits(self, ids: Sequence[int], start: int = 0) -> NDArray[np.float32]:
        """Compute the raw logits after each of `ids[start:]`, with shape `[len(ids) - start, vocabulary]`.

        `ids` must be shorter than `max_model_len`.

        Example:
            next_token_id = engine.logits(engine.tokenizer.encode("One, two,"))[-1].argmax()
        """
        if isinstance(ids, str):
            raise RequestError("logits takes token ids, not a text.")
        request = self.prepare(ids, max_tokens=1, prompt_logprobs=0, logprobs=0)
        if not 0 <= start < len(ids):
            raise RequestError(f"start is {start}, but there are {len(ids)} ids.")
        rows: list[NDArray[np.float32]] = []

        def append_row(row: torch.Tensor) -> None:
            rows.append(row.to("cpu", torch.float32, copy=True).numpy())

        self.run([replace(request, first_reported_position=start + 1, on_logits=append_row)])
        return np.stack(rows)


def _prepare_batch(prepare: Callable[[Any], Request], items: Iterable[Any]) -> list[Request]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise RequestError(f"A batch must be a list of requests, not one {type(items).__name__}.")
    requests = []
    for index, item in enumerate(items):
        try:
            requests.append(prepare(item))
        except RequestError as error:
            error.args = (f"Item {index} of the batch: {error}",)
            raise
    return requests
