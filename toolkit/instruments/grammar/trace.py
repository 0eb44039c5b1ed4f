"""Replay a text through a constraint, or trace a reply that a model generates under it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast

from toolkit.errors import RequestError
from toolkit.grammar import compile_grammar
from toolkit.grammar.backend import get_backend
from toolkit.grammar.whitespace import DEFAULT_WHITESPACE, Whitespace
from toolkit.hub import Source
from toolkit.instruments.diff.operands import load_operand
from toolkit.instruments.grammar.compare import compare_backends
from toolkit.instruments.grammar.flags import find_flags
from toolkit.instruments.grammar.probabilities import fill_probabilities, generate_tokens
from toolkit.instruments.grammar.records import Choice
from toolkit.instruments.grammar.replay import replay_tokens
from toolkit.instruments.grammar.report import GrammarTrace
from toolkit.instruments.grammar.states import TracedGrammar
from toolkit.instruments.input_limits import check_text_size
from toolkit.instruments.trace_common import validate_token_ids
from toolkit.output.records import Token
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.table import TokenTable

if TYPE_CHECKING:
    from torch.nn import Module

    from toolkit.engine.engine import Engine
    from toolkit.engine.options import SamplingKwargs
    from toolkit.engine.request import Request

DEFAULT_MAX_TOKENS = 512  # a faulty reply may never end
_OTHER_BACKEND = {"llguidance": "xgrammar", "xgrammar": "llguidance"}
_UNSUPPORTED_OPTIONS = {"n", "tools", "grammar_backend"}
_pad_table = lru_cache(maxsize=8)(TokenTable.pad_to_width)  # grammars are cached by their table's identity


def trace_grammar(
    source: "Tokenizer | Source | Engine | Module",
    *,
    tokenizer: Any = None,
    json_schema: Any = None,
    choices: Sequence[str] | None = None,
    regex: str | None = None,
    grammar: str | None = None,
    strict: bool = False,
    text: str | None = None,
    ids: Iterable[int] | None = None,
    prompt: Any = None,
    backend: str = "llguidance",
    compare: bool = False,
    table: Any = None,
    whitespace: Whitespace | int | Literal["any"] | None = None,
    **options: "Unpack[SamplingKwargs]",
) -> GrammarTrace:
    """Trace a text or token ids through one constraint, recording the token bitmask at every step.

    Args:
        source: A `Tokenizer`, its hub id or path, an `Engine`, or a loaded transformers model.
        tokenizer: For a loaded model; by default, that of the repository it was loaded from.
        json_schema, choices, regex, grammar: The constraint; pass exactly one.
        strict: Reject a schema with keywords that the mask cannot enforce.
        text, ids: What to replay. With neither, the engine generates a reply to `prompt`.
        prompt: A user message, a list of messages, or the ids of a raw prompt; without a chat template,
            a text is a raw prompt. It requires a model, and adds its probabilities to each step.
        backend: "llguidance" or "xgrammar".
        compare: Also run the other backend, and compare the masks.
        table: The id-to-bytes table to compile the grammar with, in any form that `diff_tokenizers` accepts.
        whitespace: How many consecutive whitespace characters to allow between JSON tokens, or "any".
        **options: Request options for a generated reply, such as `temperature` and `max_tokens`.

    Returns:
        A report with the `steps`, the `ending`, and `flags` for the problems found.

    Example:
        >>> import toolkit as tk
        >>> trace = tk.trace_grammar("openai-community/gpt2", regex="[0-9]+", text="4.75")
        >>> trace.ok, trace.ending.offset, trace.ending.found
        (False, 1, b'.')
    """
    constraint: dict[str, Any] = {"json_schema": json_schema, "choices": choices, "regex": regex}
    constraint |= {"grammar": grammar, "strict": strict}
    # Not isinstance: importing Engine or Module would import torch.
    if hasattr(source, "named_parameters"):
        from toolkit.engine.engine import Engine

        with Engine(cast("Module", source), tokenizer=tokenizer, max_running=1) as model_engine:
            return trace_grammar(
                model_engine, text=text, ids=ids, prompt=prompt, backend=backend, compare=compare,
                table=table, whitespace=whitespace, **constraint, **options,
            )  # fmt: skip
    if tokenizer is not None:
        raise RequestError("tokenizer applies only to a loaded transformers model.")
    engine = cast("Engine", source) if hasattr(source, "with_seams") else None
    should_generate = text is None and ids is None
    if text is not None and ids is not None:
        raise RequestError("Pass either ids or text, not both.")
    request_options: dict[str, Any] = dict(options)
    check_text_size(text, "The text")
    _check_request(engine, prompt, should_generate, request_options)
    tokenizer = engine.tokenizer if engine else load_tokenizer(cast("Tokenizer | Source", source))
    reference_table, grammar_table = _resolve_tables(tokenizer, engine, table)
    whitespace_rule = _resolve_whitespace(engine, whitespace)

    stop_ids = tokenizer.eos_ids
    context_ids: list[int] = []
    generated_tokens: list[Token] = []
    if engine and prompt is not None:
        if should_generate:
            request_options = {
                "max_tokens": DEFAULT_MAX_TOKENS,
                **request_options,
                **constraint,
                "grammar_backend": backend,
            }
            engine = engine.with_seams(
                replace(engine.seams, grammar_table=lambda _: grammar_table, whitespace=whitespace_rule)
            )
        request = prepare_request(engine, prompt, request_options)
        stop_ids = tuple(request.stop_ids)
        context_ids, generated_tokens = (
            generate_tokens(engine, request) if should_generate else (request.prompt_ids, [])
        )
    if ids is None:
        ids = (
            [token.id for token in generated_tokens] if text is None else tokenizer.encode_continuation(text)
        )
    ids = validate_token_ids(ids, reference_table)

    def compile_for_backend(name: str) -> TracedGrammar:
        compiled = compile_grammar(
            tokenizer,
            **constraint,
            backend=name,
            table=grammar_table,
            stop_ids=stop_ids,
            whitespace=whitespace_rule,
        )
        vocabulary = get_backend(name, tokenizer, grammar_table).vocabulary
        return TracedGrammar(name, compiled, vocabulary, reference_table, is_json=json_schema is not None)

    traced = compile_for_backend(backend)
    steps, ending = replay_tokens(traced, ids)
    for step, token in zip(steps, generated_tokens, strict=False):
        if step.choice in (Choice.FORCED, Choice.SAMPLED):  # record the engine's actual decision
            step.choice = Choice.FORCED if token.forced else Choice.SAMPLED
    if engine and context_ids:
        fill_probabilities(engine, context_ids, traced, steps)
    comparison = (
        compare_backends(traced, compile_for_backend(_OTHER_BACKEND[backend]), ids) if compare else None
    )
    return GrammarTrace(traced, steps, ending, comparison, find_flags(traced, ids, steps, ending, comparison))


def _resolve_tables(
    tokenizer: Tokenizer, engine: "Engine | None", table: Any
) -> tuple[TokenTable, TokenTable]:
    """Return the reference table and the grammar's table, padded to the same length."""
    reference_table = engine.table if engine else tokenizer.table
    if table is None and engine and engine.seams.grammar_table:
        table = engine.seams.grammar_table(tokenizer)
    grammar_table = reference_table if table is None else load_operand(table).table
    if not any(grammar_table.rows):
        raise RequestError("table has no non-empty row.")
    if engine and len(grammar_table) > len(reference_table):
        raise RequestError(
            f"table has {len(grammar_table):,} ids, but the model has only {len(reference_table):,}."
        )
    return _pad_table(reference_table, len(grammar_table)), _pad_table(grammar_table, len(reference_table))


def _resolve_whitespace(engine: "Engine | None", whitespace: Any) -> Whitespace:
    if whitespace == "any" or (type(whitespace) is int and whitespace >= 0):
        return Whitespace(None if whitespace == "any" else whitespace)
    if not isinstance(whitespace, Whitespace | None):
        raise RequestError('whitespace must be a non-negative integer, "any" or a Whitespace.')
    return whitespace or (engine.seams.whitespace if engine else DEFAULT_WHITESPACE)


def prepare_request(engine: "Engine", prompt: Any, options: dict[str, Any]) -> "Request":
    is_raw_prompt = isinstance(prompt, Sequence) and any(isinstance(item, int) for item in prompt[:1])
    if isinstance(prompt, str) and not (engine.tokenizer.chat_template or engine.tokenizer.mistral_chat):
        is_raw_prompt = True
    return (engine.prepare if is_raw_prompt else engine.prepare_chat)(prompt, **options)


def _check_request(
    engine: "Engine | None", prompt: Any, should_generate: bool, options: dict[str, Any]
) -> None:
    if prompt is not None and engine is None:
        raise RequestError("prompt requires a model: pass an Engine instead of a tokenizer.")
    if should_generate and prompt is None:
        raise RequestError("Pass text or ids to replay, or an Engine and a prompt to generate a reply.")
    if unsupported := options.keys() & _UNSUPPORTED_OPTIONS:
        raise RequestError(f"{min(unsupported)} is not supported: a trace has one reply and one constraint.")
    replay_options = set() if prompt is None else {"chat_template_kwargs"}
    if not should_generate and (unused := options.keys() - replay_options):
        raise RequestError(f"A replay takes no option named {min(unused)!r}.")
