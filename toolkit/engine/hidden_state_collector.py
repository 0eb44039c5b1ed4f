"""The request's side of `hidden_states`: a second request that only prefills the finished sequence.

Generation itself keeps its cache hits, drafts and forced tokens, none of which computes every position once.
"""

import secrets
from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from toolkit.engine.cache_scope import CacheScope
from toolkit.engine.engine_thread import EngineThread
from toolkit.engine.options import Options
from toolkit.engine.request import Request
from toolkit.engine.request_handle import OutputCallback
from toolkit.errors import TokenglassError
from toolkit.output.records import Chunk


class HiddenStateCollector:
    """Passes a request's chunks on, and holds each final chunk until it has its hidden states."""

    def __init__(
        self, thread: EngineThread, request: Request, on_output: OutputCallback, is_streamed: bool
    ) -> None:
        self._thread, self._request, self._on_output = thread, request, on_output
        self._output_ids: defaultdict[int, list[int]] = defaultdict(list)
        self.handle = thread.create_handle(request, self._push_output, is_streamed)

    def _push_output(self, item: Chunk | TokenglassError) -> None:
        if isinstance(item, TokenglassError):
            self._on_output(item)
            return
        self._output_ids[item.index] += item.token_ids
        if item.finish_reason is None:
            self._on_output(item)
            return
        try:
            self._submit_prefill(item)
        except TokenglassError as error:  # the engine has been closed
            self._fail(error)

    def _submit_prefill(self, final_chunk: Chunk) -> None:
        layers = self._request.options.hidden_states
        # As in `generate` of transformers, the last output token is never an input.
        token_ids = self._request.prompt_ids + self._output_ids.pop(final_chunk.index)[:-1]
        states = final_chunk.hidden_states = {}

        def store_rows(position: int, tensors: list[Tensor]) -> None:
            for layer, rows in zip(layers, tensors, strict=True):
                if layer not in states:
                    states[layer] = torch.empty(*rows.shape[:-2], len(token_ids), rows.shape[-1])
                states[layer][..., position : position + rows.shape[-2], :] = rows

        request = self._request.derive_scoring_request(
            token_ids,
            Options(hidden_states=layers),
            max_tokens=1,
            cache_scope=CacheScope(secrets.token_bytes(16)),  # a cache hit would skip positions
            on_hidden_states=store_rows,
        )
        handle = self._thread.create_handle(request, partial(self._finish_prefill, final_chunk), False)
        self.handle.add_dependent(handle)
        self._thread.submit(handle)

    def _finish_prefill(self, final_chunk: Chunk, item: Chunk | TokenglassError) -> None:
        if isinstance(item, TokenglassError):
            self._fail(item)
            return
        try:
            self._on_output(final_chunk)
        except BaseException:  # the engine's thread would cancel only the second request
            self.handle.cancel()
            raise

    def _fail(self, error: TokenglassError) -> None:
        if not self.handle.is_cancelled:
            self.handle.cancel()
            self._on_output(error)
