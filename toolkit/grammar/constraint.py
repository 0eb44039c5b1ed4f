"""One constraint on a text: a JSON schema, choices, a regex, a grammar or a structural tag."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Any, get_origin

from toolkit.errors import GrammarError
from toolkit.grammar import limits
from toolkit.grammar.backend import get_backend
from toolkit.grammar.budget import GrammarBudget, create_blocking_budget
from toolkit.grammar.cache import Cache
from toolkit.grammar.compiler import (
    MAX_CACHED_GRAMMARS,
    BudgetedState,
    CompiledConstraint,
    compile_constraint,
)
from toolkit.grammar.gbnf.token_references import TokenReferences
from toolkit.grammar.grammar_state import GrammarState, StopMatcher, StopTokens, accept_tokens
from toolkit.grammar.pydantic_schema import get_model_adapter
from toolkit.grammar.remote_state import RemoteState
from toolkit.grammar.scalar_end import ScalarEndState, end_scalar
from toolkit.grammar.schema_text import serialize_schema
from toolkit.grammar.specs import ChoicesSpec, GrammarSpec, RegexSpec, SchemaSpec, Spec
from toolkit.grammar.tag_spec import StructuralTagSpec
from toolkit.grammar.whitespace import (
    DEFAULT_WHITESPACE,
    Whitespace,
    has_terminated_scalar,
    normalize_json_prefix,
)
from toolkit.tokens.loading import TokenizerSource, load_tokenizer
from toolkit.tokens.table import TokenTable


class Grammar:
    """A compiled constraint. Any number of sequences and threads may use it at once.

    Attributes:
        unenforced: The schema's keywords that the bitmask cannot enforce, which only the validator checks.
    """

    def __init__(
        self,
        compiled: CompiledConstraint,
        stop_tokens: StopTokens,
        parse_model: Callable[[str], Any] | None,
        token_references: TokenReferences | None,
    ) -> None:
        self.table = stop_tokens.vocabulary.table
        self.stop_ids = stop_tokens.ids
        self.unenforced = compiled.unenforced
        self.token_references = token_references
        self._compiled = compiled
        self._stop_tokens = stop_tokens
        self._vocabulary = stop_tokens.vocabulary
        self._parse_model = parse_model
        self._prefill = ""
        self._prefill_state: BudgetedState | None = None  # only ever copied
        self._prefill_ends_scalar = False

    @property
    def is_remote(self) -> bool:
        """Whether matching runs in a worker process from the first token, so that any call may block."""
        return self._prefill_state.is_remote if self._prefill_state else self._compiled.inline_state is None

    def create_state(self, budget: GrammarBudget | None = None) -> GrammarState:
        """The initial state, which has no stop ids. This does not block."""
        state = self._create_state(budget or create_blocking_budget())
        return ScalarEndState(self._vocabulary, state) if self._prefill_ends_scalar else state

    def matcher(self) -> StopMatcher:
        """A matcher for one sequence, with its own time budget."""
        budget = create_blocking_budget()
        return StopMatcher(self.create_state(budget), self._stop_tokens, budget)

    def consume_prefill(self, prefill: str) -> "Grammar":
        """The grammar of the texts that complete `prefill`. It validates the prefill plus the text."""
        is_json = self._compiled.spec.is_json
        data = (normalize_json_prefix(prefill) if is_json else prefill).encode()
        state, tokens = self._create_state(create_blocking_budget()), self._vocabulary.encode_bytes(data)
        is_valid = tokens is not None and state.accept_prefix(tokens) == len(tokens)
        # Normalization drops the whitespace after a number or literal, which must still end that scalar.
        ends_scalar = is_valid and is_json and has_terminated_scalar(prefill)
        if ends_scalar:
            is_valid = end_scalar(state, self._vocabulary) is not None
            data += b" "
        if not is_valid:
            offset = self.matcher().count_allowed_bytes(data)
            excerpt = data[max(offset - 40, 0) : offset + 1].decode(errors="replace")
            raise GrammarError(
                "With continue_final_message, the final message must be the start of a text that the "
                f"constraint allows. It diverges at the end of {excerpt!r}."
            )
        grammar = copy(self)
        grammar._prefill = self._prefill + prefill
        grammar._prefill_state, grammar._prefill_ends_scalar = state, ends_scalar
        return grammar

    def allows(self, text: str) -> bool:
        """Whether the token bitmask alone lets a sequence generate `text` and stop."""
        if self.token_references:
            tokens = self.token_references.encode_text(text)
        else:
            tokens = self._vocabulary.encode_bytes(text.encode(errors="surrogatepass"))
        if tokens is None:
            return False
        state = self.create_state()
        if isinstance(state, RemoteState):  # one round trip for all tokens
            return state.accept_prefix(tokens) == len(tokens) and state.is_accepting()
        final_state = accept_tokens(state, tokens)
        return final_state is not None and final_state.is_accepting()

    def accepts(self, text: str) -> bool:
        """Whether the token bitmask allows `text`, and the validator finds it valid."""
        try:
            self.parse(text)
        except GrammarError:
            return False
        return self.allows(text)

    def parse(self, text: str, budget: GrammarBudget | None = None) -> Any:
        """Validate `text`, and return its JSON value or model instance, or for other constraints itself.

        An invalid text raises `GrammarError`.
        """
        if self.token_references:
            if not self.allows(text):
                raise GrammarError("The reply does not follow the grammar.")
            return self._prefill + text
        text = self._prefill + text
        value = self._compiled.validate(text, budget or create_blocking_budget())
        return self._parse_model(text) if self._parse_model else value

    def _create_state(self, budget: GrammarBudget) -> BudgetedState:
        if self._prefill_state:
            return self._prefill_state.copy_with_budget(budget)
        return self._compiled.create_state(budget)


_grammars: Cache[Grammar] = Cache(MAX_CACHED_GRAMMARS)


def compile_grammar(
    tokenizer: TokenizerSource,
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
) -> Grammar:
    """Compile a constraint, to test texts against it without a model. Compilation is cached.

    Args:
        tokenizer: A `Tokenizer`, or any source that `load_tokenizer` accepts.
        json_schema, choices, regex, grammar, structural_tag: The constraint, as in `Options`. Pass exactly
            one.
        strict: Whether to reject a schema with keywords that the bitmask cannot enforce.
        backend: "llguidance" or "xgrammar".
        table: A `TokenTable` to use instead of the tokenizer's.
        stop_ids: The ids that may end the text. By default, the tokenizer's EOS ids.
        whitespace: The whitespace that JSON may contain, as in `Seams`.

    Example:
        >>> import toolkit as tk
        >>> tokenizer = tk.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> schema = {"type": "array", "items": {"type": "integer"}}
        >>> grammar = tk.compile_grammar(tokenizer, json_schema=schema)
        >>> grammar.accepts('["a"]'), grammar.parse("[1, 2]")
        (False, [1, 2])
    """
    constraints = {
        "json_schema": json_schema,
        "choices": choices,
        "regex": regex,
        "grammar": grammar,
        "structural_tag": structural_tag,
    }
    names = [name for name, value in constraints.items() if value is not None]
    if len(names) != 1:
        received = " and ".join(names) or "none"
        raise GrammarError(
            f"Give exactly one of json_schema, choices, regex, grammar and structural_tag, not {received}."
        )
    tokenizer = load_tokenizer(tokenizer)
    handle = get_backend(backend, tokenizer, table)
    spec: Spec
    parse_model = None
    if isinstance(json_schema, type) or get_origin(json_schema):
        model = get_model_adapter(json_schema)
        spec, parse_model = SchemaSpec(model.schema_text, strict, whitespace), model.parse
    elif json_schema is not None:
        spec = SchemaSpec(serialize_schema(json_schema), strict, whitespace)
    elif choices is not None:
        spec = ChoicesSpec(_check_choices(choices))
    elif structural_tag is not None:
        spec = StructuralTagSpec(serialize_schema(structural_tag), strict, whitespace)
    elif regex is not None:
        spec = RegexSpec(_check_text(regex))
        limits.check_size("pattern", len(regex), limits.MAX_PATTERN_CHARACTERS)
    else:
        spec = GrammarSpec(_check_text(grammar).removeprefix("\ufeff").replace("\r\n", "\n"))
        limits.check_size("grammar", len(spec.text), limits.MAX_GRAMMAR_CHARACTERS)
    compiled = compile_constraint(handle, spec)
    stop_set = frozenset(tokenizer.eos_ids if stop_ids is None else stop_ids)

    def create_grammar() -> Grammar:
        references = spec.resolve_token_references(handle.vocabulary)
        stop_tokens = StopTokens(handle.vocabulary, stop_set, references.control_ids if references else ())
        return Grammar(compiled, stop_tokens, parse_model, references)

    return _grammars.get((compiled, stop_set, parse_model), create_grammar)


def _check_choices(choices: Any) -> tuple[str, ...]:
    items = () if isinstance(choices, str) or not isinstance(choices, Iterable) else tuple(choices)
    if not items or not all(isinstance(choice, str) for choice in items):
        raise GrammarError("choices must be a list of one or more strings.")
    limits.check_size("list of choices", len(_check_text("".join(items))) + len(items))
    return items


def _check_text(text: Any) -> str:
    if not isinstance(text, str):
        raise GrammarError(f"A regex or grammar must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise GrammarError("The constraint contains a lone surrogate, which UTF-8 cannot encode.") from None
    return text
