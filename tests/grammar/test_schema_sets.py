"""Both backends on three sets of schemas. `pytest -s` prints the percentages in docs/constraints.md."""

import json
from itertools import product

import pytest

from tests.grammar import schema_sets
from tests.grammar.matcher_helpers import BACKENDS
from toolkit.errors import GrammarError
from toolkit.grammar.schema import Schema
from toolkit.grammar.validator import Validator

# The backends' bugs that only the validator catches.
REPEATED_KEY = {"addl dup key": ['{"a":1,"\\u0061":"x"}']}
BACKEND_BUGS = {
    "llguidance": REPEATED_KEY | {"minProperties": ['{"a":1,"a":1}'], "format date": ['"2021-02-29"']},
    "xgrammar": REPEATED_KEY | {"len": ['"a\tb"', '"a\x01"']},
}

LOADERS = {
    "edge": schema_sets.load_edge_cases,
    "conformance": schema_sets.load_conformance_cases,
    "benchmark": schema_sets.load_benchmark_cases,
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *product(["edge", "conformance"], BACKENDS),
        ("benchmark", "llguidance"),
        pytest.param("benchmark", "xgrammar", marks=pytest.mark.slow),
    ],
)
def test_no_invalid_instance_is_accepted(name, backend):
    cases = LOADERS[name]()
    survey = schema_sets.run_survey(cases, backend)
    print(f"\n{name} on {backend}: {survey.coverage:.1%} coverage, {survey.strict_fraction:.1%} strict")
    assert survey.accepts_invalid == {}
    assert survey.strict_allows_invalid == (BACKEND_BUGS[backend] if name == "edge" else {})
    if (name, backend) == ("benchmark", "llguidance"):
        assert survey.coverage >= 0.95 and survey.strict_fraction >= 0.92


def test_xgrammar_accepts_no_invalid_instance_of_a_benchmark_sample():
    survey = schema_sets.run_survey(schema_sets.load_benchmark_cases()[::10], "xgrammar")
    assert survey.accepts_invalid == survey.strict_allows_invalid == {}


def is_valid(validator, text):
    try:
        validator.parse(text)
    except GrammarError:
        return False
    return True


@pytest.mark.parametrize("name", ["edge", "conformance", pytest.param("benchmark", marks=pytest.mark.slow)])
def test_validator_alone_reproduces_the_labels(name):
    mismatches = set()
    for case in LOADERS[name]():
        try:
            validator = Validator(Schema(json.dumps(case.schema)))
        except GrammarError as error:
            assert "not fetched" in str(error)
            continue
        mismatches |= {case.name for text, valid in case.texts if is_valid(validator, text) != valid}
    # The conformance suite treats every format as an annotation, whereas known formats are validated here.
    assert {
        case_name
        for case_name in mismatches
        if not (name == "conformance" and case_name.startswith("format-"))
    } == set()
