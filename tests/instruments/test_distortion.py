import json
import math

import pytest

import toolkit as tk
from tests.support import SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.commands import main
from toolkit.errors import RequestError
from toolkit.instruments.distortion.advice import suggest_change
from toolkit.instruments.grammar.overrides import Lexeme, find_overrides

PRICES = [4.75, 19.99]
PROMPTS = [f"Extract the item and its price as JSON: The coffee costs {price} dollars." for price in PRICES]


def build_schema(price_schema):
    properties = {"item": {"type": "string"}, "price": price_schema}
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def test_integer_price_is_reported_and_the_suggested_change_fixes_it(engine, tmp_path):
    report = tk.measure_distortion(engine, PROMPTS, json_schema=build_schema({"type": "integer"}))
    summary = report.paths[0]
    assert not report.ok and (summary.path, summary.overridden_count) == ("$.price", 2)
    assert [float(preferred) for preferred, _ in summary.examples] == PRICES
    assert summary.suggestion == 'allow the type "number"'

    prefix = report.texts[0][: report.texts[0].index("4") + 1]
    ids = engine.tokenizer.encode_chat(PROMPTS[0]) + engine.tokenizer.encode(prefix + ".")
    decimal_point = engine.generate(ids, prompt_logprobs=0, max_tokens=0).prompt_tokens[-1]
    removed = report.to_frame().query("prompt == 0 and path == '$.price'").removed.item()
    assert removed == pytest.approx(math.exp(decimal_point.logprob), abs=0.03)

    report.save(tmp_path / "report.json")
    assert str(tk.load_report(tmp_path / "report.json")) == str(report)
    fixed = tk.measure_distortion(engine, PROMPTS, json_schema=build_schema({"type": "number"}))
    assert fixed.ok and [json.loads(text)["price"] for text in fixed.texts] == PRICES


@pytest.mark.parametrize(
    ("prefix", "masked", "expected"),
    [
        ('{"a": 12', b".", ("$.a", True)),
        ('{"a": 1', b".", ("$.a", True)),
        ('{"a":', b' "', ("$.a", True)),
        ('{"a": 12, "b": ["x', b"\n", ("$.b[0]", True)),
        ('{"a": 12, "', b"name", ("$", False)),
        ('{"a": 12', b"}", ("$.a", False)),
        ('{"a": 12', b",\n", None),
        ('{"a": 12,', b"\n  ", None),
        ('{"a": 12, "b":', b"[", None),
        ("", b"Sure", None),
    ],
)
def test_masked_token_is_attributed_to_value_structure_or_formatting(prefix, masked, expected):
    tokenizer, text = load_real_tokenizer("gpt2"), '{"a": 12, "b": ["x y"]}'
    ids = [tokenizer.encode(character)[0] for character in text]
    steps = tk.trace_grammar(tokenizer, json_schema={}, ids=ids).steps
    steps[len(prefix)].blocked = [(len(tokenizer), 0.9)]
    table = tk.TokenTable([*tokenizer.table.rows, masked], [])
    lexemes = [(item.lexeme.path, item.lexeme.is_value) for item in find_overrides(steps, table)]
    assert lexemes == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("schema", "preferred", "expected"),
    [
        ({"enum": [1]}, "2", "add the preferred values to enum"),
        ({"type": "integer", "maximum": 5}, "60", "relax maximum"),
        ({"type": "integer"}, "null", 'allow the type "null"'),
        ({"type": "integer"}, "$4", "describe the field's format"),
    ],
)
def test_suggestion_names_the_keyword(schema, preferred, expected):
    grammar = tk.compile_grammar(load_real_tokenizer("gpt2"), json_schema={"type": "array", "items": schema})
    assert suggest_change(grammar, b"[1]", Lexeme(1, 2, "$[0]", True), preferred).startswith(expected)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [("a", {}, "list of prompts"), ([], {}, "empty"), (["a"], {"n": 2}, "n is not supported")],
)
def test_invalid_input_raises_request_error(engine, prompts, options, message):
    with pytest.raises(RequestError, match=message):
        tk.measure_distortion(engine, prompts, json_schema={}, **options)


def test_command_reads_a_prompt_file_with_bom_and_crlf(tmp_path, capsys):
    (tmp_path / "prompts.txt").write_bytes(f"\ufeff{PROMPTS[0]}\r\n\r\n".encode())
    arguments = ["--json-schema", json.dumps(build_schema({"type": "integer"})), "--kv-cache-tokens", "1024"]
    assert main(["distortion", SMOLLM2, str(tmp_path / "prompts.txt"), *arguments]) == 1
    assert "$.price for 1 of 1 prompt" in capsys.readouterr().out
