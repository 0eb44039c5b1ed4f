"""A validated, tokenized and compiled request. It is immutable, and can be run any number of times."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from toolkit.engine.bad_words import BadWords
from toolkit.engine.cache_scope import SHARED_SCOPE, CacheScope
from toolkit.engine.choice_trie import ChoiceTrie
from toolkit.engine.control_tokens import show_control_tokens
from toolkit.engine.options import Options
from toolkit.engine.overrides import DEFAULT_SEAMS, Seams
from toolkit.grammar.output_grammar import OutputGrammar
from toolkit.output.records import Reply
from toolkit.output.stream import ReplyStream
from toolkit.tokens.layout import Layout
from toolkit.tokens.table import TokenTable


def pack_sampling_params(temperature: float, top_k: int = 0, top_p: float = 1, min_p: float = 0) -> bytes:
    return struct.pack("4f", temperature, top_k, top_p, min_p)


@dataclass(frozen=True, eq=False)
class Request[Result]:
    """A validated, tokenized and compiled request, from `Engine.prepare` or `Engine.prepare_chat`.

    Its type parameter is what `Engine.run` returns for it: a `Reply`, or a list of them if `n` is above 1.

    Attributes:
        prompt_ids: The prompt's token ids.
        options: The request's `Options`, with the model's defaults applied.
        max_tokens: The maximum number of tokens that the request can generate.
    """

    prompt_ids: list[int]
    options: Options
    max_tokens: int
    stop_ids: frozenset[int]
    eos_id: int  # appended when the grammar is finished
    table: TokenTable
    layout: Layout
    output_grammar: OutputGrammar | None
    seams: Seams
    packed_sampling_params: bytes  # temperature, top-k, top-p and min-p as float32, for one join in each step
    requires_eager_bitmask: bool  # top-k, top-p, min-p and processed logprobs depend on the whole bitmask
    first_reported_position: int  # 1 with prompt_logprobs, else the prompt length
    choice_trie: ChoiceTrie | None  # None if the bitmask alone applies the constraint
    bad_words: BadWords | None = None
    cache_scope: CacheScope = SHARED_SCOPE
    on_logits: Callable[[Tensor], None] | None = None  # receives each row for which logprobs are computed
    # Receives a position, and a tensor [tokens from it on, hidden] for each of `options.hidden_states`.
    on_hidden_states: Callable[[int, list[Tensor]], None] | None = None
    # The start of the answer: it is in the prompt, and the grammar has consumed it.
    assistant_prefill: str = ""
    healed_ids: tuple[int, ...] = ()  # removed from the prompt's end; the output starts with their bytes
    shared_prefix_length: int = 0  # of `score_candidates`' prompt, which its forks read from the prefix cache

    def derive_scoring_request(
        self, prompt_ids: list[int], options: Options, max_tokens: int, **fields: Any
    ) -> "Request[Reply]":
        """A greedy, unconstrained request of the same engine, of which only the forward pass matters."""
        return Request(
            prompt_ids=prompt_ids,
            options=options,
            max_tokens=max_tokens,
            stop_ids=frozenset(),
            eos_id=self.eos_id,
            table=self.table,
            layout=Layout(),
            output_grammar=None,
            seams=DEFAULT_SEAMS,
            packed_sampling_params=pack_sampling_params(temperature=0),
            requires_eager_bitmask=False,
            choice_trie=None,
            first_reported_position=fields.pop("first_reported_position", len(prompt_ids)),
            **fields,
        )

    def create_reply_stream(self) -> ReplyStream:
        table = self.table
        if not self.options.skip_special_tokens:
            table = show_control_tokens(table, frozenset(self.layout.marker_ids))
        return ReplyStream(
            table,
            self.layout,
            prompt_ids=[*self.prompt_ids, *self.healed_ids] if self.healed_ids else self.prompt_ids,
            stop=self.options.stop,
            include_stop=self.options.include_stop_str_in_output,
            stop_ids=self.stop_ids,
            min_tokens=self.options.min_tokens,
            constrained=self.options.constrained,
            hold_back=self.seams.hold_back,
            reasoning_parser=self.seams.reasoning_parser,
            num_healed_bytes=sum(len(table.rows[token_id]) for token_id in self.healed_ids),
        )
