"""The xgrammar backend, which runs only in workers. An allowlist names the keywords that it enforces."""

import json
import re
import time
from typing import Any

import numpy as np
import xgrammar

from toolkit.errors import GrammarError
from toolkit.grammar.backend import Node, Source
from toolkit.grammar.disjoint import get_allowed_types, get_json_type
from toolkit.grammar.gbnf.parser import parse_gbnf
from toolkit.grammar.gbnf.writers import write_ebnf
from toolkit.grammar.limits import truncate_message
from toolkit.grammar.number_keywords import map_subschemas
from toolkit.grammar.number_rules import NumberRules
from toolkit.grammar.search_patterns import convert_to_full_match
from toolkit.grammar.vocabulary import Bitmask, Vocabulary, is_bit_set
from toolkit.grammar.whitespace import Whitespace
from toolkit.tokens.table import TokenKind

_MAX_FORCED_BYTES = 256  # for each call: a rule such as `root ::= "a" root` forces bytes forever
# Serialization grows with the rule count times the grammar's size: 1,100 short rules take 25 s and 556 MB.
_SERIALIZATION_SECONDS_PER_RULE_CHARACTER = 5e-7

# The library applies the first of these that a subschema has, and ignores its sibling keywords.
_EXCLUSIVE_KEYWORDS = ("$ref", "const", "enum", "anyOf", "oneOf", "allOf")
# Not `pattern`, which it matches against the JSON text, so that `.` can match the closing quote.
_ENFORCED_KEYWORDS = {
    "type", "properties", "required", "additionalProperties", "items", "prefixItems", "minItems", "maxItems",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength",
}  # fmt: skip
_ESCAPED_CHARACTER = re.compile(r'["\\\x00-\x1f]')
_UNESCAPED_TEXT = r'[^"\\\x00-\x1f]*'
_ENFORCED_FORMATS = ("uuid", "ipv4")


class XGrammarBackend:
    name = "xgrammar"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        tokens = vocabulary.build_backend_tokens()
        self._tokenizer_info = xgrammar.TokenizerInfo(
            tokens, xgrammar.VocabType.RAW, stop_token_ids=[len(tokens) - 1]
        )
        marker_ids = [
            token
            for token, kind in enumerate(vocabulary.table.kinds)
            if kind in (TokenKind.CONTROL, TokenKind.ADDED)
        ]
        # A terminal is a single-byte token or a marker. Every allowed text starts with one.
        self._terminal_ids = np.array(sorted({*vocabulary.byte_ids.values(), *marker_ids}))
        self._terminal_words = self._terminal_ids >> 5
        self._terminal_bits = (1 << (self._terminal_ids & 31)).astype(np.int32)
        self.num_mask_words = (len(tokens) + 31) // 32
        # One thread leaves the other cores to the engine. The cache shares bitmasks between equal rules.
        self._compiler = xgrammar.GrammarCompiler(self._tokenizer_info, max_threads=1, cache_enabled=True)

    def compile(self, source: Source) -> tuple["XGrammarState", str | Source]:
        """The picklable form is `source` itself if compiling again is cheaper than serializing."""
        start = time.thread_time()
        try:
            compiled = self._compile(source)
        except RuntimeError as error:
            reason = re.sub(r"^\[[\d:]+\] \S+:\d+: ", "", str(error))
            raise GrammarError(
                f"xgrammar cannot compile the constraint: {truncate_message(reason)}."
            ) from None
        compile_seconds, ebnf = time.thread_time() - start, str(compiled.grammar)
        is_cheap = ebnf.count("::=") * len(ebnf) * _SERIALIZATION_SECONDS_PER_RULE_CHARACTER < compile_seconds
        state = XGrammarState(xgrammar.GrammarMatcher(compiled), self)
        return state, compiled.serialize_json() if is_cheap else source

    def deserialize(self, serialized_grammar: str | Source) -> "XGrammarState":
        if isinstance(serialized_grammar, Source):
            compiled = self._compile(serialized_grammar)
        else:
            compiled = xgrammar.CompiledGrammar.deserialize_json(serialized_grammar, self._tokenizer_info)
        return XGrammarState(xgrammar.GrammarMatcher(compiled), self)

    def find_only_terminal(self, mask: Bitmask) -> int | None:
        """The terminal that `mask` allows, if it allows exactly one."""
        (indices,) = (mask[self._terminal_words] & self._terminal_bits).nonzero()
        return int(self._terminal_ids[indices[0]]) if len(indices) == 1 else None

    def _compile(self, source: Source) -> xgrammar.CompiledGrammar:
        self._compiler.clear_cache()  # it has no size limit, and whole grammars are cached elsewhere
        if source.language == "json":
            return self._compiler.compile_grammar(_build_json_grammar(source.text, source.whitespace))
        if source.language == "regex":
            return self._compiler.compile_regex(source.text)
        if source.language == "gbnf":
            return self._compiler.compile_grammar(write_ebnf(parse_gbnf(source.text)))
        named_grammars = {
            name: _build_json_grammar(schema, source.whitespace) for name, schema in source.schemas.items()
        }
        return self._compiler.compile_lark(source.text, named_grammars=dict(named_grammars))

    def get_unsupported_keywords(self, node: Node) -> set[str]:
        return set()

    def supports_schema(self, schema: Node) -> bool:
        return True

    def is_satisfiable(self, schema: Node) -> bool:
        return True

    def get_unenforced_keywords(self, node: Node) -> set[str]:
        if keyword := next((key for key in _EXCLUSIVE_KEYWORDS if key in node), None):
            return node.keys() - _get_enforced_siblings(keyword, node)
        if "type" not in node and not node.keys() & {"properties", "items"}:  # it then allows any value
            return set(node)
        unenforced = node.keys() - _ENFORCED_KEYWORDS
        if not set(node.get("required", ())) <= node.get("properties", {}).keys():
            unenforced.add("required")
        if node.get("additionalProperties") is not False and _ESCAPED_CHARACTER.search(
            "".join(node.get("properties", ()))
        ):
            unenforced.add("properties")  # such a key also passes as an additional one
        if "patternProperties" in node:
            unenforced |= node.keys() & {"properties", "required", "additionalProperties"}
        if "format" in node or "pattern" in node:
            unenforced |= node.keys() & {"minLength", "maxLength"}
        if node.get("format") in _ENFORCED_FORMATS:
            unenforced.remove("format")
        return unenforced


def _get_enforced_siblings(keyword: str, node: Node) -> set[str]:
    if keyword == "allOf":
        return {keyword} if len(node[keyword]) == 1 else set()
    if keyword in ("const", "enum"):
        values = node["enum"] if keyword == "enum" else [node["const"]]
        if re.search(r"\d{16}", json.dumps([value for value in values if not isinstance(value, str)])):
            return set()  # long numbers are rounded
        if {get_json_type(value) for value in values} <= get_allowed_types(node):
            return {keyword, "type"}
    return {keyword}


def _convert_patterns(node: Any) -> Any:
    """The library matches a `pattern` against the whole string, so `^a` would allow only "a"."""
    if not isinstance(node, dict):
        return node
    node = map_subschemas(node, _convert_patterns)
    if "pattern" in node:
        node["pattern"] = convert_to_full_match(node["pattern"], _UNESCAPED_TEXT) or node["pattern"]
    return node


def _build_json_grammar(schema: Node, whitespace: Whitespace) -> xgrammar.Grammar:
    whitespace_options: dict[str, Any] = {"max_whitespace_cnt": whitespace.longest_run}
    if whitespace.longest_run == 0:
        whitespace_options = {"any_whitespace": False, "separators": (", ", ": ")}
    number_rules = NumberRules(_convert_patterns(schema))
    # Its strict mode differs from ours: it forbids the properties that a schema does not mention.
    grammar = xgrammar.Grammar.from_json_schema(
        json.dumps(number_rules.schema, ensure_ascii=False), strict_mode=False, **whitespace_options
    )
    if number_rules.has_placeholders:
        return xgrammar.Grammar.from_ebnf(number_rules.substitute_placeholders(str(grammar)))
    return grammar


class XGrammarState:
    """The library's own EOS is never accepted, since it computes no bitmask after that."""

    def __init__(self, matcher: xgrammar.GrammarMatcher, backend: XGrammarBackend) -> None:
        self._matcher = matcher
        self._backend = backend
        self._vocabulary = backend.vocabulary
        self._mask: Bitmask | None = None

    def compute_bitmask(self) -> Bitmask:
        return self._get_full_bitmask()[: self._vocabulary.num_mask_words]

    def _get_full_bitmask(self) -> Bitmask:
        """Includes the rows past the vocabulary, which GBNF token references use as placeholders."""
        if self._mask is None:
            mask = np.empty(self._backend.num_mask_words, np.int32)
            self._matcher.fill_next_token_bitmask(mask)
            self._mask = mask
        return self._mask

    def is_token_allowed(self, token: int) -> bool:
        return is_bit_set(self._get_full_bitmask(), token)

    def accept_token(self, token: int) -> "XGrammarState | None":
        if not self._matcher.accept_token(token):
            return None
        self._mask = None
        return self

    def get_forced_tokens(self) -> list[int]:
        """The library's own jump-forward tokens are longest matches, so the canonical ones are found here."""
        token_bytes, terminal = self._vocabulary.token_bytes, self._find_forced_terminal()
        if terminal is None or len(token_bytes[terminal]) != 1:
            return [] if terminal is None else [terminal]
        lookahead, masks, data = self.copy(), [], b""
        while terminal is not None and len(token_bytes[terminal]) == 1 and len(data) < _MAX_FORCED_BYTES:
            masks.append(lookahead.compute_bitmask())
            data += token_bytes[terminal]
            lookahead.accept_token(terminal)
            terminal = lookahead._find_forced_terminal()
        # A token that starts in the forced bytes and extends past them may be in the canonical tokenization.
        num_safe_bytes = next(
            (offset for offset, mask in enumerate(masks) if self._allows_longer_token(data[offset:], mask)),
            len(data),
        )
        tokens = list(self._vocabulary.encode_forced_bytes(data))
        while len(self._vocabulary.decode_bytes(tokens)) > num_safe_bytes:
            tokens.pop()
        return tokens

    def is_accepting(self) -> bool:
        return self._matcher.is_completed()

    def is_terminated(self) -> bool:
        return self.is_accepting() and not self.compute_bitmask().any()

    def copy(self) -> "XGrammarState":
        state = XGrammarState(self._matcher.fork(), self._backend)
        state._mask = self._mask
        return state

    def _find_forced_terminal(self) -> int | None:
        return None if self.is_accepting() else self._backend.find_only_terminal(self.compute_bitmask())

    def _allows_longer_token(self, forced_bytes: bytes, mask: Bitmask) -> bool:
        """Whether `mask` allows any token besides the prefixes of `forced_bytes`."""
        num_allowed = int(np.bitwise_count(mask.view(np.uint32)).sum())
        return num_allowed > len(self._vocabulary.index.find_prefix_tokens(forced_bytes))
