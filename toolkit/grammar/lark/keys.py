"""The keys of an object in an ArgumentFormat: listed, matched by `patternProperties`, or additional."""

import json
import re
from collections.abc import Collection, Sequence

from toolkit.errors import GrammarError
from toolkit.grammar.backend import lark_literal
from toolkit.grammar.lark.builder import Alternative, LarkBuilder, Pattern, Rule, escape_regex
from toolkit.grammar.limits import truncate_message
from toolkit.grammar.search_patterns import write_search_pattern
from toolkit.tokens.formats.patterns import MAX_KEY_CHARACTERS
from toolkit.tokens.layout import GEMMA_QUOTE, ArgumentFormat, ValueSyntax

PYTHON_STRING = r"/'([^'\\]|\\[\x00-\U0010ffff])*'/"
ESCAPED_CHARACTERS = r'"\\\x00-\x1f'  # the contents of a character class
_ESCAPE = r'\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f])'  # only the canonical ones
_KEY_REST = f'([^{ESCAPED_CHARACTERS}]|{_ESCAPE})*"'


def list_key_spellings(builder: LarkBuilder, key: str, object_format: ArgumentFormat) -> list[Alternative]:
    if not object_format.key_delimiters:
        is_python = object_format.syntax == ValueSyntax.PYTHON
        return [(json.dumps(key, ensure_ascii=False),), *[(repr(key),)] * is_python]
    text = key
    for character, escape in object_format.key_escapes:
        text = text.replace(character, escape)
    is_plain = 0 < len(text) <= MAX_KEY_CHARACTERS and set(text).isdisjoint(
        object_format.key_delimiters + "\n"
    )
    if is_plain and (object_format.value_close or (text == text.strip() and text[0] not in "'\"()")):
        return [(text,)]
    if object_format.syntax == ValueSyntax.GEMMA:
        quote = builder.convert_text(GEMMA_QUOTE)
        if GEMMA_QUOTE not in key or isinstance(quote[0], Rule):  # only the marker's token ends a string
            return [(*quote, key, *quote)]
    raise GrammarError(
        f"This model's tool-call format cannot write a parameter named {truncate_message(key, 80)!r}."
    )


def write_unescaped_json_key(pattern: str) -> str | None:
    """A terminal of llguidance for the JSON keys that match `pattern` and need no escape sequence."""
    source = write_search_pattern(pattern)
    return source and rf'("\"" ({source} & /[^{ESCAPED_CHARACTERS}]*/) "\"")'


def write_any_key(object_format: ArgumentFormat) -> str:
    if delimiters := escape_regex(object_format.key_delimiters):
        # A key that starts with a quote or a bracket would be read as a value.
        return rf"/[^{delimiters}\s\x22\x27\x28\x29][^{delimiters}\n]{{0,{MAX_KEY_CHARACTERS - 1}}}/"
    json_key = f'/"{_KEY_REST}/'
    return f"({json_key} | {PYTHON_STRING})" if object_format.syntax == ValueSyntax.PYTHON else json_key


def exclude_keys(source: str, listed: Sequence[Alternative], terminals: Sequence[str] = ()) -> Pattern:
    """The terminal `source` of llguidance without the `listed` spellings and the matches of `terminals`."""
    literals = [lark_literal(text) for text, *rest in listed if isinstance(text, str) and not rest]
    excluded = " | ".join([*literals, *terminals])
    return Pattern(f"({source} & ~({excluded}))" if excluded else source)


def write_unlisted_json_key(builder: LarkBuilder, keys: Collection[str]) -> Alternative:
    """The complement of the trie of `keys`, for xgrammar, which has no `~`.

    It does not exclude a key that needs an escape sequence, and neither does the library's own complement.
    """
    # Nodes are numbered, because storing each prefix would be quadratic in a key's length.
    children: list[dict[str, int]] = [{}]
    listed_nodes = set()
    for key in keys:
        if not re.search(f"[{ESCAPED_CHARACTERS}]", key):
            node = 0
            for character in key:
                node = children[node].setdefault(character, len(children))
                if node == len(children):
                    children.append({})
            listed_nodes.add(node)
    # These are the forms of the library's own rules, whose bitmasks it computes fastest.
    escape, rest = builder.add_terminal(f"/{_ESCAPE}/"), builder.create_name()
    builder.define_rule(rest, rf'"\"" | /[^{ESCAPED_CHARACTERS}]/ {rest} | {escape} {rest}')
    names = [builder.create_name() for _ in children]
    for node, child_by_character in enumerate(children):
        branches = [
            f"/[^{escape_regex(''.join(child_by_character))}{ESCAPED_CHARACTERS}]/ {rest}",
            f"{escape} {rest}",
        ]
        branches += [f"{lark_literal(text)} {names[child]}" for text, child in child_by_character.items()]
        branches += [] if node in listed_nodes else [lark_literal('"')]
        builder.define_rule(names[node], " | ".join(branches))
    return ('"', Rule(names[0]))
