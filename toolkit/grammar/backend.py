"""The interface of a grammar backend, and the cache of backends by tokenizer."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, Protocol

from toolkit.errors import GrammarError
from toolkit.grammar.cache import Cache
from toolkit.grammar.grammar_state import GrammarState
from toolkit.grammar.vocabulary import Vocabulary
from toolkit.grammar.whitespace import DEFAULT_WHITESPACE, Whitespace
from toolkit.grammar.worker_pool import WorkerPool
from toolkit.tokens.table import TokenTable

if TYPE_CHECKING:
    from toolkit.tokens import Tokenizer

Node = dict[str, Any]  # one subschema

_BACKEND_CLASSES = {
    "llguidance": ("toolkit.grammar.llguidance_backend", "LLGuidanceBackend"),
    "xgrammar": ("toolkit.grammar.xgrammar_backend", "XGrammarBackend"),
}
# xgrammar has no limits of its own, and one bitmask of a short regex can take many seconds.
_INLINE_BACKENDS = ("llguidance",)


@dataclass(frozen=True)
class Source:
    """The input of `Backend.compile`."""

    language: Literal["json", "regex", "lark", "gbnf"]
    text: Any  # for "json", the schema
    schemas: Mapping[str, Any] = field(default_factory=dict)  # what a Lark grammar references as @name
    whitespace: Whitespace = DEFAULT_WHITESPACE

    @classmethod
    def from_grammar(cls, text: str) -> "Source":
        """Detects the language, because clients send Lark and GBNF in the same field."""
        return cls("gbnf" if re.search(r"(?m)^[ \t]*[\w-]+\s*::=", text) else "lark", text)


class Backend(Protocol):
    """A grammar library, initialized for one vocabulary."""

    name: str
    vocabulary: Vocabulary

    def compile(self, source: Source) -> tuple[GrammarState, Any]:
        """The initial state, to be copied for each sequence, and a picklable form of the grammar."""

    def deserialize(self, serialized_grammar: Any) -> GrammarState:
        """The initial state of a grammar that another process compiled."""

    def get_unsupported_keywords(self, node: Node) -> set[str]:
        """The unsupported keywords of a subschema, which must not be passed to the library."""

    def supports_schema(self, schema: Node) -> bool:
        """Whether the library supports a schema as a whole, given that it supports each subschema."""

    def is_satisfiable(self, schema: Node) -> bool:
        """False if the library can tell that no value satisfies a schema."""

    def get_unenforced_keywords(self, node: Node) -> set[str]:
        """The keywords of a subschema that the library accepts but may not enforce."""


@dataclass(frozen=True, eq=False)
class BackendHandle:
    """A backend's worker pool, and its instance in this process if it may run here."""

    vocabulary: Vocabulary
    pool: WorkerPool
    inline_backend: Backend | None


_handles: Cache[BackendHandle] = Cache(16)


def get_backend(name: str, tokenizer: "Tokenizer", table: TokenTable | None) -> BackendHandle:
    """The cached backend for `tokenizer`. `table` overrides the tokenizer's own."""
    if name not in _BACKEND_CLASSES:
        raise GrammarError(
            f"There is no grammar backend named {name!r}; choose {' or '.join(_BACKEND_CLASSES)}."
        )
    if tokenizer.lossy:
        raise GrammarError(
            f"{tokenizer.name} does not keep the bytes of its text, so it cannot be used with a constraint."
        )
    grammar_table = tokenizer.table if table is None else table

    def create_handle() -> BackendHandle:
        vocabulary = Vocabulary(grammar_table, tokenizer.encode_continuation)
        inline_backend = create_backend(name, vocabulary) if name in _INLINE_BACKENDS else None
        return BackendHandle(vocabulary, WorkerPool(name, vocabulary), inline_backend)

    return _handles.get((name, tokenizer, grammar_table), create_handle)


def create_backend(name: str, vocabulary: Vocabulary) -> Backend:
    """Imports the library on demand, since xgrammar imports torch."""
    module_name, class_name = _BACKEND_CLASSES[name]
    return getattr(import_module(module_name), class_name)(vocabulary)


def lark_literal(text: str) -> str:
    """`text` as a Lark string literal: as in JSON, except that llguidance rejects a raw DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
