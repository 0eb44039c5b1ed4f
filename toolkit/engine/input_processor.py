"""Validates options, tokenizes the prompt and compiles the grammar, all on the caller's thread."""

import operator
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from toolkit.engine.assistant_prefill import find_answer_prefill, restore_trailing_whitespace
from toolkit.engine.bad_words import BadWords
from toolkit.engine.choice_trie import ChoiceTrie, build_choice_trie
from toolkit.engine.context_length import ContextLengthError, get_max_tokens, truncate_prompt
from toolkit.engine.control_tokens import encode_raw_prompt, prepend_chat_bos
from toolkit.engine.options import Options
from toolkit.engine.overrides import Seams
from toolkit.engine.request import Request, pack_sampling_params
from toolkit.engine.token_healing import heal_prompt
from toolkit.engine.tool_choice import resolve_allowed_tools
from toolkit.errors import RequestError
from toolkit.grammar.limits import MAX_TOOL_CHARACTERS, check_size
from toolkit.grammar.output_grammar import compile_output_grammar
from toolkit.tokens import Tokenizer
from toolkit.tokens.dialect import detect_layout
from toolkit.tokens.layout import Layout
from toolkit.tokens.messages import MAX_NESTING
from toolkit.tokens.table import TokenTable

Messages = str | Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int]

CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")
MAX_TRUNCATED_CHARACTERS = 4_000_000


class InputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        table: TokenTable,
        eos_ids: Sequence[int],
        defaults: Mapping[str, Any],
        max_model_len: int,
        num_hidden_states: int,
        seams: Seams,
    ) -> None:
        self.tokenizer, self.table, self.eos_ids = tokenizer, table, eos_ids
        self.defaults, self.max_model_len, self.seams = defaults, max_model_len, seams
        self._num_hidden_states = num_hidden_states
        build_table = seams.grammar_table
        self._grammar_table = build_table(tokenizer).pad_to_width(len(table)) if build_table else table
        self._max_token_bytes = max(map(len, table.rows))

    def process_chat(self, messages: Messages, kwargs: dict[str, Any]) -> Request:
        options = Options.from_kwargs(kwargs, self.defaults)
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        tool_characters = _count_characters(options.tools or "", "tools")
        check_size("list of tools", tool_characters, MAX_TOOL_CHARACTERS)
        self._check_prompt_characters(
            tool_characters
            + _count_characters(messages, "messages")
            + _count_characters(options.chat_template_kwargs or "", "chat_template_kwargs"),
            options,
        )
        if reserved := {"messages", "tools"} & set(options.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.")
        if options.must_call and not options.tools:
            raise RequestError("tool_choice requires a tool call, but tools is empty.")
        ids = self.tokenizer.encode_chat(
            messages, tools=options.tools or None, **options.chat_template_kwargs
        )
        prefill = find_answer_prefill(self.tokenizer, messages, ids, options)
        ids = restore_trailing_whitespace(self.tokenizer, ids, prefill)
        ids = prepend_chat_bos(self.tokenizer, ids, options.add_special_tokens)
        return self._build_request(ids, options, options.reasoning_parser, prefill)

    def process_prompt(self, prompt: Prompt, kwargs: dict[str, Any]) -> Request:
        options = Options.from_kwargs(kwargs, self.defaults)
        for name in CHAT_OPTIONS:
            if name in options.model_fields_set:
                raise RequestError(f"{name} needs a chat, not a raw prompt.")
        if isinstance(prompt, str):
            self._check_prompt_characters(len(prompt), options)
            ids = encode_raw_prompt(self.tokenizer, prompt, options.add_special_tokens)
        else:
            ids = _read_ids(prompt)
        # A raw prompt is the user's own template, so its output is parsed only on request.
        parser_options = options.model_fields_set & {"reasoning_parser", "thinking_budget"}
        return self._build_request(ids, options, options.reasoning_parser if parser_options else "none")

    def check_runnable(self, request: Request) -> None:
        """Another engine's request may have ids of another vocabulary, or never fit the KV cache."""
        if not isinstance(request, Request):
            raise RequestError(f"Only a prepared request can be run, not a {type(request).__name__}.")
        if request.table is not self.table and request.table.rows != self.table.rows:
            raise RequestError("The request was prepared by an engine with another vocabulary.")
        if len(request.prompt_ids) + request.max_tokens > self.max_model_len:
            raise RequestError("The request was prepared by an engine with a longer context.")
        self._check_hidden_states(request.options)

    def _build_request(
        self, ids: list[int], options: Options, reasoning_parser: str, prefill: str = ""
    ) -> Request:
        ids = truncate_prompt(ids, options, self.max_model_len)
        if options.filters_logits:
            options = options.model_copy(update={"fast_forward": False})
        options = options.apply_stopping_defaults(self.defaults, self.max_model_len - len(ids))
        max_tokens = get_max_tokens(len(ids), options, self.max_model_len)
        self._check_ids("The prompt", ids)
        self._check_ids("logit_bias", list(options.logit_bias))
        self._check_ids("stop_token_ids", options.stop_token_ids)
        self._check_ids("allowed_token_ids", options.allowed_token_ids or ())
        self._check_hidden_states(options)
        if options.thinking_budget is not None and reasoning_parser == "none":
            raise RequestError('thinking_budget cannot be combined with reasoning_parser="none".')

        tools, tool_choice = resolve_allowed_tools(options.tools, options.tool_choice)
        allows_tool_calls = bool(tools) and tool_choice != "none"
        layout = detect_layout(
            self.tokenizer,
            ids,
            reasoning_parser=reasoning_parser,
            tools=allows_tool_calls,
            must_call=options.must_call,
            enable_thinking=options.chat_template_kwargs.get("enable_thinking") is not False,
        )
        if prefill:
            layout = Layout()  # neither reasoning nor a call can start inside the answer
        stop_ids = frozenset([*options.stop_token_ids, *(() if options.ignore_eos else self.eos_ids)])
        output_grammar = compile_output_grammar(
            self.tokenizer,
            layout,
            json_schema=options.json_schema,
            choices=options.choices,
            regex=options.regex,
            grammar=options.grammar,
            structural_tag=options.structural_tag,
            strict=options.strict,
            backend=options.grammar_backend,
            table=self._grammar_table,
            stop_ids=tuple(dict.fromkeys([*self.eos_ids, *options.stop_token_ids])),
            whitespace=self.seams.whitespace,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=options.parallel_tool_calls,
            thinking_budget=options.thinking_budget,
            prefill=prefill,
        )
        if output_grammar and options.ignore_eos:
            raise RequestError("ignore_eos cannot be combined with a constraint, tools or a thinking budget.")
        if output_grammar:
            layout = output_grammar.layout

        healed_ids: list[int] = []
        if options.token_healing:
            if output_grammar:
                raise RequestError(
                    "token_healing cannot be combined with a constraint, tools or a thinking budget."
                )
            ids, healed_ids, options = heal_prompt(self.table, ids, options, stop_ids, max_tokens)

        temperature = 1 if options.temperature is None else options.temperature
        if temperature < 1e-5:  # dividing by less could overflow, and would select the same token
            temperature = 0
        top_k = min(max(options.top_k or 0, 0), len(self.table))
        top_p, min_p = options.top_p or 1, options.min_p or 0
        is_truncated = temperature > 0 and (top_k > 0 or top_p < 1 or min_p > 0)
        return Request(
            prompt_ids=ids,
            options=options,
            max_tokens=max_tokens,
            stop_ids=stop_ids,
            eos_id=self.eos_ids[0],
            table=self.table,
            layout=layout,
            output_grammar=output_grammar,
            seams=self.seams,
            packed_sampling_params=pack_sampling_params(temperature, top_k, top_p, min_p),
            requires_eager_bitmask=is_truncated
            or options.filters_logits
            or options.logprobs_mode == "processed",
            first_reported_position=len(ids) if options.prompt_logprobs is None else 1,
            assistant_prefill=prefill,
            choice_trie=self._build_choice_trie(options, layout, prefill),
            healed_ids=tuple(healed_ids),
            bad_words=BadWords(self.table, options.bad_words) if options.bad_words else None,
        )

    def _build_choice_trie(self, options: Options, layout: Layout, prefill: str) -> ChoiceTrie | None:
        """A replaced grammar table acts through the bitmask, and `fast_forward=False` samples every token."""
        if options.choices is None or self.seams.grammar_table or not options.fast_forward:
            return None
        if layout.answer and layout.answer.close:  # markup ends the answer, so EOS cannot score a choice
            return None
        return build_choice_trie(self.tokenizer, frozenset(options.choices), prefill)

    def _check_prompt_characters(self, characters: int, options: Options) -> None:
        """Reject a text that no tokenization could fit, without the cost of tokenizing it."""
        min_length = -(-characters // self._max_token_bytes)
        if min_length <= self.max_model_len:
            return
        if options.truncate_prompt_tokens is None:
            raise ContextLengthError(
                f"The prompt is too long: {characters:,} characters cannot fit "
                f"the context of {self.max_model_len:,} tokens (max_model_len).",
                min_length,
                options.max_tokens or 0,
                self.max_model_len,
            )
        if characters > MAX_TRUNCATED_CHARACTERS:
            raise RequestError(
                f"The prompt is too long: it has {characters:,} characters, and truncate_prompt_tokens "
                f"applies to at most {MAX_TRUNCATED_CHARACTERS:,}."
            )

    def _check_hidden_states(self, options: Options) -> None:
        count = self._num_hidden_states
        for index in options.hidden_states:
            if not -count <= index < count:
                raise RequestError(
                    f"hidden_states has the index {index}, but indices range from {-count} to {count - 1}."
                )

    def _check_ids(self, name: str, ids: Sequence[int]) -> None:
        for token_id in (min(ids), max(ids)) if ids else ():
            if not 0 <= token_id < len(self.table):
                raise RequestError(
                    f"{name} has the id {token_id}, but ids range from 0 to {len(self.table) - 1}."
                )


def _count_characters(value: Any, name: str) -> int:
    try:
        return len(str(value))
    except RecursionError:
        raise RequestError(f"{name} is nested more than {MAX_NESTING} levels deep.") from None


def _read_ids(prompt: Sequence[int]) -> list[int]:
    # These types iterate as integers too, so they would be misread as token ids.
    if not isinstance(prompt, bytes | bytearray | Set | Mapping):
        with suppress(TypeError):
            return list(map(operator.index, prompt))
    raise RequestError("A prompt must be a text or a list of token ids.")
