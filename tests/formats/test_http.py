"""The released HTTP request fields and Prometheus metrics."""

import json
from types import SimpleNamespace

from prometheus_client import generate_latest

import toolkit as tk
from tests.support import ROOT
from toolkit.engine.core import EngineStats
from toolkit.protocol.openai.completions import CompletionRequest
from toolkit.server.metrics import Metrics
from toolkit.server.openapi import BODY_CLASS_BY_ROUTE


def describe_fields(path, schema, definitions):
    """One line for each field, nested ones too: its JSON Schema, without Python class names."""
    for name, field in schema["properties"].items():
        nested = []

        def inline_references(node, nested=nested):
            if "$ref" in node:
                nested.append(definitions[node.pop("$ref").rpartition("/")[2]])
                node["type"] = "object"
            return {key: value for key, value in node.items() if key not in ("title", "examples")}

        constraints = json.loads(json.dumps(field), object_hook=inline_references)
        required = " required" if name in schema.get("required", ()) else ""
        yield f"{path}{name}{required} {json.dumps(constraints, sort_keys=True)}"
        for definition in nested:
            yield from describe_fields(f"{path}{name}.", definition, definitions)


def describe_routes():
    for route, body in BODY_CLASS_BY_ROUTE.items():
        schema = body.model_json_schema()
        yield from describe_fields(f"{route} ", schema, schema.get("$defs"))


def test_request_fields_match_release():
    expected = (ROOT / "tests/data/http-fields.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(describe_routes()) == sorted(expected)


def test_each_request_field_sets_its_option():
    fields = {
        "temperature": 0.1, "top_k": 2, "top_p": 0.3, "min_p": 0.4, "repetition_penalty": 0.5,
        "presence_penalty": 0.6, "frequency_penalty": 0.7, "logit_bias": {8: 9}, "seed": 10, "n": 11,
        "max_tokens": 13, "min_tokens": 12, "stop": "end", "stop_token_ids": [14],
        "include_stop_str_in_output": True, "ignore_eos": True, "logprobs": 15, "prompt_logprobs": 16,
        "logprobs_mode": "processed", "strict": True, "grammar_backend": "xgrammar", "fast_forward": False,
        "reasoning_parser": "none", "thinking_budget": 17, "tools": [{"type": "function"}],
        "tool_choice": "required", "parallel_tool_calls": False, "chat_template_kwargs": {"a": 1},
    }  # fmt: skip
    for constraint in ({"json_schema": {}}, {"choices": ["a"]}, {"regex": "b"}, {"grammar": "c"}):
        body = CompletionRequest.from_fields({"prompt": "Hi", **fields, **constraint})
        assert tk.Options(**body.build_options()) == tk.Options(**fields, **constraint)


def test_metrics_match_release():
    metrics = Metrics(SimpleNamespace(stats=lambda: EngineStats(*range(1, 11))))
    metrics.record_request("/health", 200, 0.5)
    lines = [
        line
        for line in generate_latest(metrics.registry).decode().splitlines()
        if "tokenglass_" in line and "_created" not in line and not line.startswith("# HELP")
    ]
    assert lines == (ROOT / "tests/data/metrics.txt").read_text(encoding="utf-8").splitlines()
