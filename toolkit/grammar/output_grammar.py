"""The grammar of a whole output: free reasoning, then the constrained answer or tool calls.

output = [think-open reasoning think-close newlines] body
body   = calls                     tool_choice is "required" or names a tool
       | answer | calls            there is a response format
       | free-text [calls]         there is none
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from toolkit.errors import GrammarError
from toolkit.grammar.backend import get_backend
from toolkit.grammar.budget import GrammarBudget, create_blocking_budget
from toolkit.grammar.cache import Cache
from toolkit.grammar.compiler import MAX_CACHED_GRAMMARS, CompiledConstraint, compile_constraint
from toolkit.grammar.constraint import Grammar, compile_grammar
from toolkit.grammar.grammar_state import GrammarState, StopMatcher, StopTokens
from toolkit.grammar.limits import truncate_message
from toolkit.grammar.specs import ToolCallsSpec
from toolkit.grammar.states import (
    BranchState,
    ClosableState,
    FinalState,
    ForcedTokensState,
    FreeTextState,
    NewlineState,
    TextUntilMarkerState,
)
from toolkit.grammar.tools import parse_tools
from toolkit.grammar.transition import MarkerTransition
from toolkit.grammar.vocabulary import Vocabulary, is_bit_set
from toolkit.grammar.whitespace import DEFAULT_WHITESPACE, Whitespace
from toolkit.tokens.formats.signatures import ToolSignatures
from toolkit.tokens.layout import AnswerFormat, Layout, ToolCallFormat
from toolkit.tokens.table import TokenTable

if TYPE_CHECKING:
    from toolkit.tokens import Tokenizer

# What chat templates write after reasoning. An answer's own leading newline can only follow a full separator.
TEMPLATE_SEPARATOR_NEWLINES = 2


class OutputGrammar:
    """Any number of requests and threads may use one instance at once."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        layout: Layout,
        stop_ids: frozenset[int],
        answer: Grammar | None,
        tool_calls: CompiledConstraint | None,
        requires_call: bool,
        thinking_budget: int | None,
    ) -> None:
        self.answer = answer
        self._vocabulary = vocabulary
        self._tool_calls = tool_calls
        self._requires_call = requires_call
        self._reasoning_format = layout.thinking
        self._max_reasoning_tokens = thinking_budget
        self._is_body_free = not (answer or requires_call)  # whether the body may be any text, or empty
        control_ids = answer.token_references.control_ids if answer and answer.token_references else []
        self._stop_tokens = StopTokens(vocabulary, stop_ids, [*layout.marker_ids, *control_ids])
        tag_ids = [layout.thinking.open.id, layout.thinking.close.id] if layout.thinking else []
        self._answer_covers_reasoning = not requires_call and _references_any(answer, tag_ids)
        if self._answer_covers_reasoning and thinking_budget is not None:
            raise GrammarError(
                "thinking_budget cannot be applied to a grammar that references a reasoning tag."
            )
        self.is_remote = bool((answer and answer.is_remote) or (tool_calls and not tool_calls.inline_state))
        self._answer_format = layout.answer
        self._to_calls_anywhere = self._to_calls_at_start = self._to_end = None
        # The parser discards these control tokens, or reads calls that precede EOS in unclosed reasoning.
        framing_ids = _list_marker_ids(layout.answer)
        call_ids = _list_marker_ids(layout.calling) if tool_calls and self._is_body_free else []
        signatures = None
        if tool_calls and layout.calling:
            assert isinstance(tool_calls.spec, ToolCallsSpec)
            tools = tool_calls.spec.tools
            signatures = ToolSignatures({tool.name: partial(json.loads, tool.schema_text) for tool in tools})
            if not requires_call:
                at_start, anywhere = layout.calling.list_trigger_markers([tool.name for tool in tools])
                if anywhere and not answer:
                    self._to_calls_anywhere = MarkerTransition(
                        vocabulary, anywhere, self._create_state_in_call, framing_ids
                    )
                if markers := at_start + anywhere * bool(answer):
                    self._to_calls_at_start = MarkerTransition(
                        vocabulary, markers, self._create_state_in_call
                    )
        self._free_text = FreeTextState(vocabulary, framing_ids)
        if thinking := layout.thinking:
            self._to_reasoning = MarkerTransition(
                vocabulary, [thinking.open], lambda budget, _: self._create_reasoning_state(budget)
            )
            self._to_body = MarkerTransition(
                vocabulary,
                [thinking.close],
                lambda budget, _: self._create_state_after_reasoning(budget),
                call_ids,
            )
        if layout.answer:
            self._to_answer = MarkerTransition(
                vocabulary, [layout.answer.open], lambda budget, _: self._create_answer_state(budget)
            )
        if layout.answer and layout.answer.close and layout.answer.close.atoms[0].id is not None:
            self._to_end = MarkerTransition(
                vocabulary, [layout.answer.close], lambda *_: FinalState(vocabulary)
            )
        self.max_separator_newlines = layout.max_separator_newlines
        if layout.thinking and answer and _may_start_with_newline(answer, vocabulary):
            self.max_separator_newlines = TEMPLATE_SEPARATOR_NEWLINES
        # What the parser needs in order to read this grammar's outputs.
        self.layout = replace(
            layout, max_separator_newlines=self.max_separator_newlines, signatures=signatures
        )

    def matcher(self, budget: GrammarBudget | None = None) -> StopMatcher:
        """A matcher for one sequence, which charges its request's `budget`. It may block if `is_remote`."""
        budget = budget or create_blocking_budget()
        if self.is_remote:
            budget.is_slow = True
        if self._reasoning_format is None:
            state = self._create_body_state(budget)
        elif self._answer_covers_reasoning:  # as in llama.cpp, the grammar then covers the whole output
            state, open_id = self._create_body_state(budget), self._reasoning_format.open.id
            if (
                self._reasoning_format.opened
                and open_id is not None
                and _references_any(self.answer, [open_id])
            ):
                state = state.accept_token(open_id) or state  # the prompt already has this tag
        elif self._reasoning_format.opened:
            state = self._create_reasoning_state(budget)
        else:
            state = BranchState(self._to_reasoning, budget, self._create_body_state(budget))
        return StopMatcher(state, self._stop_tokens, budget)

    def parse(self, text: str, calls: Sequence[tuple[str, str]], budget: GrammarBudget | None = None) -> Any:
        """Validate a finished output: each call (name and JSON text), or the answer, which is returned."""
        budget = budget or create_blocking_budget()
        budget.raise_if_cancelled()
        if calls and self._tool_calls:
            assert isinstance(self._tool_calls.spec, ToolCallsSpec)
            tool_names = {tool.name for tool in self._tool_calls.spec.tools}
            if len(calls) > 1 and not self._tool_calls.spec.parallel:
                raise GrammarError(f"The reply has {len(calls)} tool calls, but the request allows only one.")
            for name, arguments in calls:
                if name not in tool_names:
                    raise GrammarError(
                        f"The reply calls {truncate_message(name, 80)!r}, which is not an allowed tool."
                    )
                self._tool_calls.validate(arguments, budget, name)
            return None
        if self._requires_call:
            raise GrammarError("The reply calls no tool, though tool_choice requires one.")
        if self.answer and self.answer.token_references:
            return text  # the text does not determine the tokens, and the matcher has accepted those
        return self.answer.parse(text, budget) if self.answer else None

    def _create_reasoning_state(self, budget: GrammarBudget) -> GrammarState:
        state = TextUntilMarkerState(self._to_body, budget, self._is_body_free, self._max_reasoning_tokens)
        return state.apply_token_limit()

    def _create_state_after_reasoning(self, budget: GrammarBudget) -> GrammarState:
        state = self._create_body_state(budget)
        return (
            state
            if self._is_body_free
            else NewlineState(self._vocabulary, state, self.max_separator_newlines)
        )

    def _create_body_state(self, budget: GrammarBudget) -> GrammarState:
        if self._tool_calls and self._requires_call:
            return self._tool_calls.create_state(budget)
        state: GrammarState = self._free_text
        if self.answer and self._answer_format and not self._answer_format.opened:
            state = ForcedTokensState(self._to_answer, budget, self._to_answer.encode_marker())
        elif self.answer:
            state = self._create_answer_state(budget)
        elif self._to_calls_anywhere:
            state = TextUntilMarkerState(self._to_calls_anywhere, budget, allows_end=True)
        return BranchState(self._to_calls_at_start, budget, state) if self._to_calls_at_start else state

    def _create_answer_state(self, budget: GrammarBudget) -> GrammarState:
        assert self.answer is not None
        state = self.answer.create_state(budget)
        if self._to_end is None:
            return state
        return ClosableState(state, ForcedTokensState(self._to_end, budget, self._to_end.encode_marker()))

    def _create_state_in_call(self, budget: GrammarBudget, trigger_tokens: list[int]) -> GrammarState | None:
        """The backend's grammar starts with the trigger, so that a required call can force it."""
        assert self._tool_calls is not None
        state = self._tool_calls.create_state(budget)
        return state if state.accept_prefix(trigger_tokens) == len(trigger_tokens) else None


def _list_marker_ids(part: AnswerFormat | ToolCallFormat | None) -> list[int]:
    return [marker.id for marker in part.markers if marker.id is not None] if part else []


def _may_start_with_newline(answer: Grammar, vocabulary: Vocabulary) -> bool:
    bitmask = answer.create_state(create_blocking_budget()).compute_bitmask()
    return any(is_bit_set(bitmask, token) for token in vocabulary.index.find_tokens_starting_with(b"\n"))


def _references_any(answer: Grammar | None, token_ids: Iterable[int | None]) -> bool:
    references = answer.token_references if answer else None
    return references is not None and any(map(references.has_positive_reference, token_ids))


_output_grammars: Cache[OutputGrammar] = Cache(MAX_CACHED_GRAMMARS)


def compile_output_grammar(
    tokenizer: "Tokenizer",
    layout: Layout,
    *,
    json_schema: Any = None,
    choices: Sequence[str] | None = None,
    regex: str | None = None,
    grammar: str | None = None,
    structural_tag: str | dict[str, Any] | None = None,
    strict: bool = False,
    backend: str = "llguidance",
    table: TokenTable | None = None,
    stop_ids: Iterable[int] | None = None,
    whitespace: Whitespace = DEFAULT_WHITESPACE,
    tools: Sequence[dict[str, Any]] | None = None,
    tool_choice: str | dict[str, Any] = "auto",
    parallel_tool_calls: bool = True,
    thinking_budget: int | None = None,
    prefill: str = "",
) -> OutputGrammar | None:
    """The output grammar of a request, or None if nothing about its output is constrained.

    `prefill` is the start of the constrained answer, which the prompt already contains.
    """
    allowed_tools = parse_tools(tools, tool_choice, strict)
    thinking_budget = thinking_budget if layout.thinking else None
    stop_set = frozenset(tokenizer.eos_ids if stop_ids is None else stop_ids)
    answer = tool_calls = None
    if any(value is not None for value in (json_schema, choices, regex, grammar, structural_tag)):
        answer = compile_grammar(
            tokenizer, json_schema=json_schema, choices=choices, regex=regex, grammar=grammar, strict=strict,
            backend=backend, table=table, stop_ids=stop_set, whitespace=whitespace,
            structural_tag=structural_tag,
        )  # fmt: skip
    elif not allowed_tools and thinking_budget is None:
        return None
    handle = get_backend(backend, tokenizer, table)
    if answer and prefill:  # not cached, since a prefill is rarely repeated and would evict other entries
        if _references_any(answer, map(tokenizer.marker_id, tokenizer.reasoning_tags or ())):
            raise GrammarError(
                "continue_final_message cannot be combined with a grammar that references a reasoning tag."
            )
        return OutputGrammar(
            handle.vocabulary, layout, stop_set, answer.consume_prefill(prefill), None, False, None
        )
    if allowed_tools:
        if layout.calling is None:
            raise GrammarError("The output format has no tool-call syntax, so tools cannot be called.")
        parallel = parallel_tool_calls and isinstance(tool_choice, str)  # a named tool is called exactly once
        tool_calls = compile_constraint(
            handle, ToolCallsSpec(allowed_tools, layout.calling, parallel, whitespace)
        )
    requires_call = bool(tool_calls) and tool_choice != "auto"
    args = (handle.vocabulary, layout, stop_set, answer, tool_calls, requires_call, thinking_budget)
    return _output_grammars.get(args, lambda: OutputGrammar(*args))
