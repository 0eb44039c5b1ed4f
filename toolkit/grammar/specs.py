"""Each kind of constraint as a hashable, picklable spec, which compiles in this process or in a worker."""

import json
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from toolkit.errors import GrammarError
from toolkit.grammar import limits
from toolkit.grammar.backend import Backend, Node, Source, lark_literal
from toolkit.grammar.gbnf.token_references import TokenReferences, resolve_token_references
from toolkit.grammar.gbnf.token_state import TokenReferenceState
from toolkit.grammar.grammar_state import GrammarState
from toolkit.grammar.lark.tool_calls import write_json_answer, write_tool_calls
from toolkit.grammar.patterns import compile_pattern
from toolkit.grammar.protocol import CompileResult
from toolkit.grammar.tools import Tool
from toolkit.grammar.vocabulary import Vocabulary
from toolkit.grammar.whitespace import Whitespace
from toolkit.tokens.layout import ToolCallFormat

if TYPE_CHECKING:
    from toolkit.grammar.schema_subset import UnenforcedKeyword

# Takes a text, and the tool's name if the text is a call's arguments. Raises GrammarError if it is invalid.
TextValidator = Callable[[str, str | None], Any]
Prepared = tuple[Source, TextValidator | None, tuple["UnenforcedKeyword", ...]]

# Past these sizes, steps that cannot be interrupted can take longer than `limits.INLINE_SECONDS`.
_MAX_REMEASURED_SECONDS = 1.0
_MAX_INLINE_CHARACTERS = 16_000
_MAX_INLINE_OBJECTS = 100
_MAX_INLINE_PATTERN_CHARACTERS = 500
_MAX_INLINE_FORCED_BYTES = 16_000  # llguidance finds a whole run of forced bytes in one call

_REPETITION = re.compile(r"(\)?)\{(\d{1,12})")


class Spec:
    """The base of the specs."""

    is_json: ClassVar[bool] = False
    has_validator: ClassVar[bool] = True  # False where the grammar is the only definition

    def prepare(self, backend: Backend) -> Prepared:
        """The backend's input, the validator, and the keywords that only the validator enforces."""
        raise NotImplementedError

    def create_validator(self) -> TextValidator:
        raise NotImplementedError

    def resolve_token_references(self, vocabulary: Vocabulary) -> TokenReferences | None:
        return None

    def is_small(self) -> bool:
        """Whether compilation may be attempted in this process."""
        raise NotImplementedError

    def has_bounded_calls(self) -> bool:
        """Whether nothing in the constraint is known to make a single matcher call slow without warning."""
        raise NotImplementedError


@dataclass(frozen=True)
class SchemaSpec(Spec):
    schema_text: str
    strict: bool
    whitespace: Whitespace
    is_json = True

    def prepare(self, backend: Backend) -> Prepared:
        enforced_schema, validator, unenforced = self.split_schema(backend)
        return write_json_answer(backend, enforced_schema, self.whitespace), validator, unenforced

    def split_schema(self, backend: Backend) -> tuple[Node, TextValidator, tuple["UnenforcedKeyword", ...]]:
        from toolkit.grammar.schema import Schema
        from toolkit.grammar.schema_subset import extract_enforceable_subset
        from toolkit.grammar.validator import Validator

        schema = Schema(self.schema_text)
        enforced_schema, unenforced = extract_enforceable_subset(schema, backend, self.strict)
        return enforced_schema, Validator(schema).parse, unenforced

    def create_validator(self) -> TextValidator:
        from toolkit.grammar.schema import Schema
        from toolkit.grammar.validator import Validator

        return Validator(Schema(self.schema_text)).parse

    def is_small(self) -> bool:
        return _are_small_schemas([self.schema_text])

    def has_bounded_calls(self) -> bool:
        return _has_bounded_forced_bytes(self.schema_text)


@dataclass(frozen=True)
class ToolCallsSpec(Spec):
    """One or more tool calls, from the first opening marker to the end of the output."""

    tools: tuple[Tool, ...]
    call_format: ToolCallFormat
    parallel: bool
    whitespace: Whitespace
    is_json = True

    def prepare(self, backend: Backend) -> Prepared:
        validators, schemas = {}, {}
        for tool in self.tools:
            try:
                spec = SchemaSpec(tool.schema_text, tool.strict, self.whitespace)
                schemas[tool], validators[tool.name], _ = spec.split_schema(backend)
            except GrammarError as error:
                raise GrammarError(f"Tool {tool.name!r}: {error}") from None
        source = write_tool_calls(backend, self.call_format, schemas, self.parallel, self.whitespace)
        return source, lambda text, name: validators[str(name)](text, name), ()

    def create_validator(self) -> TextValidator:
        specs = {tool.name: SchemaSpec(tool.schema_text, tool.strict, self.whitespace) for tool in self.tools}
        get_validator = cache(lambda name: specs[name].create_validator())  # most tools are never called
        return lambda text, name: get_validator(name)(text, name)

    def is_small(self) -> bool:
        return _are_small_schemas([tool.schema_text for tool in self.tools])

    def has_bounded_calls(self) -> bool:
        return all(_has_bounded_forced_bytes(tool.schema_text) for tool in self.tools)


@dataclass(frozen=True)
class ChoicesSpec(Spec):
    choices: tuple[str, ...]

    def prepare(self, backend: Backend) -> Prepared:
        for character in dict.fromkeys("".join(self.choices)):
            if backend.vocabulary.encode_bytes(character.encode()) is None:
                raise GrammarError(f"A choice contains {character!r}, which this vocabulary cannot encode.")
        literals = " | ".join(lark_literal(choice) for choice in dict.fromkeys(self.choices) if choice)
        lark = f"start: CHOICE{'?' * ('' in self.choices)}\nCHOICE: {literals}" if literals else 'start: ""'
        return Source("lark", lark), self.create_validator(), ()

    def create_validator(self) -> TextValidator:
        choices = frozenset(self.choices)

        def validate(text: str, _: str | None) -> str:
            if text not in choices:
                raise GrammarError(
                    f"The reply {limits.truncate_message(text, 80)!r} is not one of the choices."
                )
            return text

        return validate

    def is_small(self) -> bool:
        return sum(map(len, self.choices)) + len(self.choices) <= _MAX_INLINE_CHARACTERS

    def has_bounded_calls(self) -> bool:
        return max(map(len, self.choices)) <= _MAX_INLINE_FORCED_BYTES


@dataclass(frozen=True)
class RegexSpec(Spec):
    regex: str

    def prepare(self, backend: Backend) -> Prepared:
        return Source("regex", self.regex), self.create_validator(), ()

    def create_validator(self) -> TextValidator:
        pattern = compile_pattern(self.regex)

        def validate(text: str, _: str | None) -> str:
            if not pattern.fullmatch(text, timeout=limits.check_time()):
                raise GrammarError(
                    f"The reply {limits.truncate_message(text, 80)!r} does not match the regex."
                )
            return text

        return validate

    def is_small(self) -> bool:
        return _is_small_pattern(self.regex)

    def has_bounded_calls(self) -> bool:
        return _estimate_unrolled_length(self.regex) <= _MAX_INLINE_FORCED_BYTES


@dataclass(frozen=True)
class GrammarSpec(Spec):
    """Lark or GBNF. One bitmask of a three-line ambiguous grammar can take hundreds of milliseconds."""

    text: str
    has_validator = False

    def prepare(self, backend: Backend) -> Prepared:
        return Source.from_grammar(self.text), None, ()

    def resolve_token_references(self, vocabulary: Vocabulary) -> TokenReferences | None:
        is_gbnf = Source.from_grammar(self.text).language == "gbnf"
        return resolve_token_references(self.text, vocabulary) if is_gbnf else None

    def is_small(self) -> bool:
        return len(self.text) <= _MAX_INLINE_PATTERN_CHARACTERS * 8

    def has_bounded_calls(self) -> bool:
        return False


class _SerializedTokenGrammar(NamedTuple):
    spec: Spec
    backend_grammar: Any


def deserialize_grammar(serialized_grammar: Any, backend: Backend) -> GrammarState:
    """The initial state for a `CompileResult.serialized_grammar`."""
    if not isinstance(serialized_grammar, _SerializedTokenGrammar):
        return backend.deserialize(serialized_grammar)
    references = serialized_grammar.spec.resolve_token_references(backend.vocabulary)
    assert references is not None
    return TokenReferenceState(references, [backend.deserialize(serialized_grammar.backend_grammar)])


def compile_spec(spec: Spec, backend: Backend) -> tuple[GrammarState, TextValidator | None, CompileResult]:
    """The initial state, the validator, and what another process needs to know of the compilation."""
    source, validator, unenforced = spec.prepare(backend)
    limits.check_time()
    references = spec.resolve_token_references(backend.vocabulary)

    def compile_source() -> tuple[GrammarState, Any, float]:
        start = time.thread_time()
        if references:
            state, serialized_grammar = backend.compile(Source("gbnf", references.backend_text))
            state = TokenReferenceState(references, [state])
            serialized_grammar = _SerializedTokenGrammar(spec, serialized_grammar)
        else:
            state, serialized_grammar = backend.compile(source)
        if not (state.is_accepting() or state.compute_bitmask().any()):
            raise GrammarError("No text that this vocabulary can encode satisfies the constraint.")
        return state, serialized_grammar, time.thread_time() - start

    state, serialized_grammar, seconds = compile_source()
    may_match_inline = backend.name == "llguidance" and spec.has_bounded_calls()
    # The result is cached, so one garbage collection or a cold worker must not mark the grammar as slow.
    if may_match_inline and limits.INLINE_SECONDS < seconds < _MAX_REMEASURED_SECONDS:
        state, serialized_grammar, seconds = compile_source()
    can_match_inline = may_match_inline and seconds <= limits.INLINE_SECONDS
    return state, validator, CompileResult(serialized_grammar, unenforced, can_match_inline)


@cache
def import_schema_modules() -> None:
    """Importing jsonschema is slow, so it is deferred, and kept out of any time limit."""
    import_module("toolkit.grammar.schema_subset")


def _are_small_schemas(texts: list[str]) -> bool:
    if sum(map(len, texts)) > _MAX_INLINE_CHARACTERS:
        return False
    if sum(text.count("{") for text in texts) > _MAX_INLINE_OBJECTS:
        return False
    members = (member for text in texts for member in _iterate_members(text))
    return all(
        _is_small_pattern(value) for key, value in members if key == "pattern" and isinstance(value, str)
    )


def _has_bounded_forced_bytes(schema_text: str) -> bool:
    def estimate_length(key: str, value: Any) -> float:
        if key == "minLength" and isinstance(value, int | float):
            return value
        if not isinstance(value, str) or key == "description":
            return len(key)
        return _estimate_unrolled_length(value) if key == "pattern" else len(value)

    return all(
        estimate_length(*member) <= _MAX_INLINE_FORCED_BYTES for member in _iterate_members(schema_text)
    )


def _iterate_members(schema_text: str) -> Iterator[tuple[str, Any]]:
    """Each key and value at any depth. Array items, and the keys of `patternProperties`, count as values."""
    try:
        stack = [("", json.loads(schema_text.removeprefix("\ufeff")))]
    except (ValueError, RecursionError):
        return  # compilation reports it
    while stack:
        key, value = stack.pop()
        yield key, value
        if isinstance(value, list):
            stack += [(key, item) for item in value]
        elif isinstance(value, dict):
            stack += value.items()
            if key == "patternProperties":
                stack += [("pattern", pattern) for pattern in value]


def _is_small_pattern(pattern: str) -> bool:
    is_short = len(pattern) <= _MAX_INLINE_PATTERN_CHARACTERS
    return is_short and _estimate_unrolled_length(pattern) <= _MAX_INLINE_FORCED_BYTES


def _estimate_unrolled_length(pattern: str) -> int:
    """A pattern's length with its minimum repetitions unrolled, as if all repeated groups were nested."""
    repetitions = [
        (bool(group_end), max(int(digits), 1)) for group_end, digits in _REPETITION.findall(pattern)
    ]
    length = len(pattern) + sum(minimum for is_group, minimum in repetitions if not is_group)
    return length * math.prod(minimum for is_group, minimum in repetitions if is_group)
