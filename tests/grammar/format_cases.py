"""Tokenizers with their reasoning and tool-call markers, and tools, for tests of whole outputs."""

import pytest

from tests.grammar.matcher_helpers import accept_tokens
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar.output_grammar import compile_output_grammar
from toolkit.tokens.formats.catalog import HERMES, MISTRAL_LIST, MISTRAL_NAMED_WITH_ID
from toolkit.tokens.layout import Layout, Marker, ReasoningFormat

SWITCH = {
    "type": "object",
    "properties": {"to": {"$ref": "#/$defs/state"}},
    "required": ["to"],
    "additionalProperties": False,
    "$defs": {"state": {"enum": ["on", "off"]}},
}
NOTE = {
    "properties": {"text": {"$ref": "#/$defs/state"}},
    "required": ["text"],
    "additionalProperties": False,
    "$defs": {"state": {"type": "string"}},
}
SCHEMAS = {"set": SWITCH, "set_note": NOTE, "ping": None}


def make_tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def make_named_choice(name):
    return {"type": "function", "function": {"name": name}}


TOOLS = [make_tool(name, schema) for name, schema in SCHEMAS.items()]


class FormatCase:
    """A tokenizer with its markers. `encode` takes each marker as its literal text."""

    def __init__(self, name, call_format, think):
        self.name, self.call_format = name, call_format
        self.marker_texts = (*think, *(marker.text for marker in call_format.markers))

    @property
    def tokenizer(self):
        return load_real_tokenizer(self.name)

    def get_marker(self, text):
        # The packaged Tekken predates some markers, so unused control ids substitute for them.
        substitute_ids = {"[THINK]": 34, "[/THINK]": 35, "[ARGS]": 32, "[CALL_ID]": 33}
        return Marker(text, substitute_ids.get(text, self.tokenizer.marker_id(text)))

    def build_layout(self, has_reasoning=True, opened=False):
        think, end = map(self.get_marker, self.marker_texts[:2])
        calling = self.call_format.bind_tokens(lambda text: self.get_marker(text).id)
        return Layout(ReasoningFormat(think, end, opened) if has_reasoning else None, calling)

    def encode(self, *pieces):
        markers = {text: self.get_marker(text).id for text in self.marker_texts}
        encode_text = self.tokenizer.encode_continuation
        return [
            token
            for piece in pieces
            for token in ([markers[piece]] if markers.get(piece) else encode_text(piece))
        ]


THINK_TAGS = ("<think>", "</think>")
BYTES = FormatCase("smollm2", HERMES, THINK_TAGS)
QWEN = FormatCase("qwen3", HERMES, THINK_TAGS)
LISTED = FormatCase("sentencepiece", MISTRAL_LIST, THINK_TAGS)
NAMED = FormatCase("tekken", MISTRAL_NAMED_WITH_ID, ("[THINK]", "[/THINK]"))
for_each_format = pytest.mark.parametrize("format_case", [BYTES, QWEN, LISTED, NAMED], ids=lambda d: d.name)


def compile_for_format(format_case, layout=None, **options):
    return compile_output_grammar(format_case.tokenizer, layout or format_case.build_layout(), **options)


def is_output_allowed(output_grammar, format_case, *pieces):
    matcher = output_grammar.matcher()
    try:
        accept_tokens(matcher, [*format_case.encode(*pieces), format_case.tokenizer.eos_ids[0]])
    except GrammarError:
        return False
    return True
