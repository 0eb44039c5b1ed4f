"""Structural tags. xgrammar, which defines their shapes, is the oracle for which texts they allow."""

import json

import pytest
import xgrammar
from xgrammar.testing import _is_grammar_accept_string as is_accepted_by_xgrammar

import toolkit as tk
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
JSON_CITY = {"type": "json_schema", "json_schema": CITY}
ANY_TEXT = {"type": "any_text"}
CALL = '<f=a>{"city": "Oslo"}</f>'
CALL_TAG = {"type": "tag", "begin": "<f=a>", "content": JSON_CITY, "end": "</f>"}
NOTE_TAG = {"type": "tag", "begin": "<f=ab>", "content": ANY_TEXT, "end": ["</f>", "END"]}
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f="], "tags": [CALL_TAG, NOTE_TAG]}
NUMBER = {"type": "regex", "pattern": "[0-9]+"}
FORMATS = {
    "triggered": TRIGGERED,
    "at least one": TRIGGERED | {"at_least_one": True},
    "at most one": TRIGGERED | {"stop_after_first": True},
    "exactly one": TRIGGERED | {"at_least_one": True, "stop_after_first": True},
    "excludes": TRIGGERED | {"excludes": ["Hi"]},
    "separated": {"type": "tags_with_separator", "tags": [CALL_TAG, NOTE_TAG], "separator": ", "},
    "nested": {"type": "tag", "begin": "Hi", "content": TRIGGERED, "end": "!"},
    "sequence": {"type": "sequence", "elements": [{"type": "optional", "content": NOTE_TAG}, NUMBER]},
    "text before a tag": {"type": "sequence", "elements": [ANY_TEXT | {"excludes": ["<f=a>"]}, CALL_TAG]},
    "union": {
        "type": "or",
        "elements": [{"type": "const_string", "value": "Hi"}, {"type": "plus", "content": CALL_TAG}],
    },
    "repeat": {"type": "repeat", "min": 2, "max": 2, "content": CALL_TAG},
}
TEXTS = [
    *(
        "",
        "Hi",
        "Hi <f",
        "Hi <f=",
        "12",
        "Hi 🦊!",
        "<f=ab>x\nEND12",
        "<f=ab></f>",
        "<f=ab>x</f>y</f>",
        "<f=b>",
    ),
    *(CALL, CALL * 2, f"{CALL}, {CALL}", f"Hi <{CALL}", f"Hi{CALL} so!", f"{CALL} so", CALL[:-1]),
    CALL.replace("Oslo", "Rome"),
]


def compile_tag(structural_tag, **options):
    return tk.compile_grammar(load_real_tokenizer("smollm2"), structural_tag=structural_tag, **options)


@pytest.mark.parametrize("name", FORMATS)
def test_bitmask_and_validator_each_agree_with_xgrammar(name):
    structural_tag = {"type": "structural_tag", "format": FORMATS[name]}
    oracle, grammar = xgrammar.Grammar.from_structural_tag(structural_tag), compile_tag(structural_tag)

    def is_valid(text):
        try:
            return grammar.parse(text) == text
        except GrammarError:
            return False

    expected = [text for text in TEXTS if is_accepted_by_xgrammar(oracle, text)]
    assert list(filter(grammar.allows, TEXTS)) == list(filter(is_valid, TEXTS)) == expected != []


def test_older_shape_is_validated_against_the_whole_schema():
    structure = {"begin": "<n>", "schema": {"type": "array", "uniqueItems": True}, "end": "</n>"}
    structural_tag = json.dumps({"type": "structural_tag", "structures": [structure], "triggers": ["<n"]})
    grammar = compile_tag(structural_tag)
    assert grammar.accepts("a <n>[1, 2]</n> b") and grammar.allows("<n>[1, 1]</n>")
    with pytest.raises(GrammarError, match="uniqueItems"):
        grammar.parse("<n>[1, 1]</n>")
    with pytest.raises(GrammarError, match=r"strict.*uniqueItems"):
        compile_tag(structural_tag, strict=True)


def test_serialized_xgrammar_model_is_accepted():
    model = xgrammar.StructuralTag.model_validate({"format": TRIGGERED})
    assert compile_tag(model.model_dump()).accepts(CALL)


@pytest.mark.parametrize(
    ("structural_tag", "cause"),
    [
        ("{", "not JSON"),
        ({"type": "structural_tag"}, 'with "format"'),
        ({"structures": [{"begin": "a"}], "triggers": ["a"]}, r"structures\[0\]"),
        ({"format": {"type": "any_tokens"}}, "type any_tokens"),
        ({"format": JSON_CITY | {"style": "qwen_xml"}}, "style is not supported"),
        ({"format": {"type": "tag", "begin": 5}}, "begin is missing or has the wrong type"),
        ({"format": TRIGGERED | {"triggers": ["<g"]}}, "exactly one trigger"),
        ({"format": TRIGGERED | {"triggers": ["<f=", "<g"]}}, "no tag begins with"),
        ({"format": {"type": "sequence", "elements": [ANY_TEXT, NUMBER]}}, "free text must end"),
        ({"format": {"type": "repeat", "min": 3, "max": 2, "content": NUMBER}}, "min <= max"),
    ],
)
def test_invalid_structural_tag_names_the_cause(structural_tag, cause):
    with pytest.raises(GrammarError, match=cause):
        compile_tag(structural_tag)
