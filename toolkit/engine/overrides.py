"""Overrides of the engine's own components. `toolkit.faults` injects bugs through them."""

from collections.abc import Callable
from dataclasses import dataclass

from toolkit.grammar.whitespace import DEFAULT_WHITESPACE, Whitespace
from toolkit.output.holdback import HoldBack, hold_back_to_token_boundary
from toolkit.output.logprobs import DescribeToken, describe_token
from toolkit.output.parser import ParserFactory, ReplyParser
from toolkit.tokens import Tokenizer
from toolkit.tokens.table import TokenTable


@dataclass(frozen=True)
class Seams:
    """Hooks that replace components of the engine, for `Engine(seams=)` and `Engine.with_seams`.

    Attributes:
        grammar_table: A function from the `Tokenizer` to the `TokenTable` that grammars are compiled with.
            None means the tokenizer's own table.
        whitespace: `Whitespace(n)`, from `toolkit.grammar.whitespace`, allows `n` consecutive whitespace
            characters in JSON, or any number if `n` is None. With 0, the separators are exactly `", "` and
            `": "`.
        hold_back: A function from a `toolkit.output.holdback.Progress` to `(characters, tokens)`, the offsets
            up to which a stream may emit its output.
        reasoning_parser: A subclass of `toolkit.output.parser.ReplyParser` that overrides `read` or `chunk`.
        describe_token: A function `(table, id, logprob, top)` that builds a `Token`. `top` holds pairs of id
            and logprob.

    Example:
        from toolkit.faults.streaming import fixed_count
        faulty = engine.with_seams(tk.Seams(hold_back=fixed_count))
    """

    grammar_table: Callable[[Tokenizer], TokenTable] | None = None
    whitespace: Whitespace = DEFAULT_WHITESPACE
    hold_back: HoldBack = hold_back_to_token_boundary
    reasoning_parser: ParserFactory = ReplyParser
    describe_token: DescribeToken = describe_token


DEFAULT_SEAMS = Seams()
