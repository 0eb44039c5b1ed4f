"""The default backend. llguidance never raises: a failure is a state, whose bitmask allows only EOS."""

import json
import re
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from toolkit.errors import GrammarError
from toolkit.grammar.backend import Node, Source
from toolkit.grammar.gbnf.lexemes import find_nonlexical_nodes, find_parser_nodes
from toolkit.grammar.gbnf.parser import parse_gbnf
from toolkit.grammar.gbnf.writers import write_lark
from toolkit.grammar.limits import check_time, truncate_message
from toolkit.grammar.number_keywords import BOUND_KEYWORDS, rewrite_numeric_keywords
from toolkit.grammar.vocabulary import Bitmask, Vocabulary
from toolkit.grammar.whitespace import Whitespace

# The library's default limits reject an enum of a few thousand strings. Its verbose errors quote the output.
_create_limits = partial(
    LLParserLimits,
    max_items_in_row=5_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)
_LIMITS = _create_limits()
_INLINE_LIMITS = _create_limits(initial_lexer_fuel=300_000)
# Where lexemes are single characters, one bitmask takes the parser through the whole vocabulary. The same
# limit ends an infinite run of forced bytes, so other grammars keep the library's lower one.
_SPLIT_LEXEME_LIMITS = _create_limits(step_max_items=1_500_000)
# A slice is a set of tokens that is added to a bitmask at once, without a walk through the trie. The
# defaults stop at 10 and 30 characters; these finer ones halve the cost of bitmasks under `maxLength`.
# They omit "<", with which the closing markup of a raw string starts.
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(rf'[^<"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (2, 4, 6, 8, 10, 13, 16, 30, "")),
]
_EMPTY_MASK_ERROR = "NoExtensionBias"
_UNSATISFIABLE_ERROR = "Unsatisfiable"
_BYTE_TOKENIZER = LLTokenizer("byte")

# Whether these compile depends on their values.
_VALUE_DEPENDENT_KEYWORDS = ("pattern", "format", "multipleOf", *BOUND_KEYWORDS)


class SerializedGrammar(NamedTuple):
    """llguidance cannot serialize a compiled grammar, so another process compiles this definition again."""

    definition: str
    has_split_lexemes: bool


class LLGuidanceBackend:
    name = "llguidance"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._tokenizer = LLTokenizer(TokenizerWrapper(_TokenizerAdapter(vocabulary)), slices=_SLICES)

    def compile(self, source: Source) -> tuple["LLGuidanceState", SerializedGrammar]:
        schemas = {name: rewrite_numeric_keywords(schema) for name, schema in source.schemas.items()}
        rewritten = replace(source, text=rewrite_numeric_keywords(source.text), schemas=schemas)
        matcher = self._create_matcher(grammar := _serialize_source(rewritten))
        if matcher.is_error() and rewritten != source:
            # The added branches can exceed the size limit, and an error should quote the user's bounds.
            matcher = self._create_matcher(grammar := _serialize_source(source))
        return self._create_state(matcher), grammar

    def deserialize(self, serialized_grammar: SerializedGrammar) -> "LLGuidanceState":
        return self._create_state(self._create_matcher(serialized_grammar))

    def _create_matcher(self, grammar: SerializedGrammar) -> LLMatcher:
        limits = _SPLIT_LEXEME_LIMITS if grammar.has_split_lexemes else _LIMITS
        matcher = _compile_matcher(self._tokenizer, grammar.definition, limits)
        matcher.consume_tokens([])  # lets a grammar of the empty string detect that it has ended
        return matcher

    def _create_state(self, matcher: LLMatcher) -> "LLGuidanceState":
        if matcher.is_error():
            raise GrammarError(f"llguidance cannot compile the constraint: {_format_error(matcher)}.")
        return LLGuidanceState(matcher, self.vocabulary)

    def get_unsupported_keywords(self, node: Node) -> set[str]:
        unsupported = {
            key
            for key in _VALUE_DEPENDENT_KEYWORDS
            if key in node and not _supports_keywords({key: node[key]})
        }
        unsupported |= {key for key in ("const", "enum") if key in node and _loses_precision(node[key])}
        object_schema: Node = {"properties": dict.fromkeys(node.get("properties", ()), True)}
        patterns = dict.fromkeys(node.get("patternProperties", ()), True)
        if patterns and not _supports_keywords(object_schema | {"patternProperties": patterns}):
            unsupported.add("patternProperties")
        counts = {key: node[key] for key in ("minProperties", "maxProperties") if key in node}
        is_closed = node.get("additionalProperties") is False
        object_schema |= {"required": node.get("required", []), "additionalProperties": not is_closed}
        if counts and not _supports_keywords(object_schema | counts):
            unsupported |= counts.keys()
        return unsupported

    def supports_schema(self, schema: Node) -> bool:
        return _supports_schema(json.dumps(schema))

    def is_satisfiable(self, schema: Node) -> bool:
        return not _find_schema_error(json.dumps(schema)).startswith(_UNSATISFIABLE_ERROR)

    def get_unenforced_keywords(self, node: Node) -> set[str]:
        return {key for key in BOUND_KEYWORDS if key in node and _loses_precision(node[key])}


class LLGuidanceState:
    __slots__ = ("_forced_tokens", "_matcher", "_vocabulary")

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._forced_tokens: list[int] | None = None

    def compute_bitmask(self) -> Bitmask:
        mask_bytes = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self._raise_unless_dead_end()
            return self._vocabulary.create_bitmask(())
        return np.frombuffer(mask_bytes, np.int32, self._vocabulary.num_mask_words)

    def is_token_allowed(self, token: int) -> bool:
        # Where tokens are forced the bitmask has only the first, though any tokenization would validate.
        if forced_tokens := self.get_forced_tokens() if self._forced_tokens is None else self._forced_tokens:
            return token == forced_tokens[0]
        num_valid = self._matcher.validate_tokens([token])
        if self._matcher.is_error():
            self._raise_unless_dead_end()
            return False
        return num_valid > 0

    def accept_token(self, token: int) -> "LLGuidanceState | None":
        num_consumed = self._matcher.try_consume_tokens([token])
        if self._matcher.is_error():
            self._raise_unless_dead_end()
            return None
        if not num_consumed:
            return None
        self._forced_tokens = None
        return self

    def get_forced_tokens(self) -> list[int]:
        if self._forced_tokens is None:
            self._forced_tokens = self._matcher.compute_ff_tokens()
        return self._forced_tokens

    def is_accepting(self) -> bool:
        return self._matcher.is_accepting()

    def is_terminated(self) -> bool:
        if not self._matcher.is_stopped():
            return False
        if self._matcher.is_error():
            self._raise_unless_dead_end()
            return False
        return True

    def copy(self) -> "LLGuidanceState":
        return LLGuidanceState(self._matcher.deep_copy(), self._vocabulary)

    def _raise_unless_dead_end(self) -> None:
        """The library also reports an empty bitmask as an error, which StopMatcher explains better."""
        if _EMPTY_MASK_ERROR not in self._matcher.get_error():
            raise GrammarError(f"llguidance cannot follow the constraint: {_format_error(self._matcher)}.")


class _TokenizerAdapter:
    """A vocabulary with the interface that TokenizerWrapper expects."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = vocabulary.build_backend_tokens()
        self.eos_token_id = len(self.tokens) - 1
        self._encode = vocabulary.encode_forced_bytes

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data)


def _format_error(matcher: LLMatcher) -> str:
    """The library's message without its excerpts, whose carets point at nothing once on one line."""
    message = matcher.get_error().partition("<backtrace>")[0]
    message = re.sub(r"(?s)regex parse error:.*?\nerror: ", "", message)
    return truncate_message(re.split(r"\n\s*\d+ \| ", message)[0])


def _compile_matcher(tokenizer: LLTokenizer, definition: str, limits: LLParserLimits) -> LLMatcher:
    """The library cannot be interrupted, so under a CPU timeout it gets less fuel.

    Any error may then be due to that, and TimeoutError leaves the decision to a worker process.
    """
    is_inline = check_time() is not None
    matcher = LLMatcher(tokenizer, definition, log_level=0, limits=_INLINE_LIMITS if is_inline else limits)
    if is_inline and matcher.is_error() and not matcher.get_error().startswith(_UNSATISFIABLE_ERROR):
        raise TimeoutError
    return matcher


def _serialize_source(source: Source) -> SerializedGrammar:
    if source.language != "gbnf":
        return SerializedGrammar(_write_definition(source), has_split_lexemes=False)
    root = parse_gbnf(source.text)
    parser_nodes = find_parser_nodes(root)
    definition = _write_definition(Source("lark", write_lark(root, parser_nodes)))
    return SerializedGrammar(definition, has_split_lexemes=parser_nodes != find_nonlexical_nodes(root))


def _write_definition(source: Source) -> str:
    if source.language == "regex":
        return LLMatcher.grammar_from_regex(regex_to_lark(source.text, "d"))  # \d as 0-9, as in a schema
    if source.language == "json":
        return json.dumps({"grammars": [_build_json_grammar(source.text, source.whitespace)]})
    named_schemas = [
        {"name": name, **_build_json_grammar(schema, source.whitespace)}
        for name, schema in source.schemas.items()
    ]
    return json.dumps({"grammars": [{"lark_grammar": source.text}, *named_schemas]})


def _build_json_grammar(schema: Node, whitespace: Whitespace) -> dict[str, Any]:
    options: dict[str, Any] = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    if whitespace.longest_run != 0:
        options = {"whitespace_pattern": rf"[ \t\r\n]{{1,{whitespace.longest_run or ''}}}"}
    return {"json_schema": schema | {"x-guidance": options}}


def _find_schema_error(schema_text: str) -> str:
    return _compile_matcher(
        _BYTE_TOKENIZER, LLMatcher.grammar_from_json_schema(schema_text), _LIMITS
    ).get_error()


def _supports_schema(schema_text: str) -> bool:
    """An unsatisfiable subschema may be optional, so it counts as supported."""
    error = _find_schema_error(schema_text)
    return not error or error.startswith(_UNSATISFIABLE_ERROR)


_supports_schema_cached = lru_cache(maxsize=256)(_supports_schema)


def _supports_keywords(node: Node) -> bool:
    return _supports_schema_cached(json.dumps(node))


def _loses_precision(value: Any) -> bool:
    """Whether a constant contains an integer that changes when the library parses it as float64."""
    if isinstance(value, dict | list):
        return any(map(_loses_precision, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53
