"""Three schema sets with labelled instances, and a survey of a backend's results on them."""

import json
from dataclasses import dataclass, field
from functools import cache

from tests.support import ROOT, read_jsonl, require_external_dataset
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar import compile_grammar
from toolkit.grammar.whitespace import DEFAULT_WHITESPACE, Whitespace
from toolkit.tokens.table import TokenTable


@dataclass
class SchemaCase:
    name: str
    schema: object
    texts: list  # of (text, valid)
    whitespace: Whitespace = DEFAULT_WHITESPACE


def load_edge_cases():
    """These texts vary in whitespace, which the default separators would reject regardless of the schema."""
    return [
        SchemaCase(row["name"], row["schema"], [(t["text"], t["valid"]) for t in row["texts"]], Whitespace(2))
        for row in read_jsonl(ROOT / "data/cases/awkward-schemas.jsonl")
    ]


def _load_external_cases(name):
    return [
        SchemaCase(
            row["name"],
            row["schema"],
            [(json.dumps(test["data"], ensure_ascii=False), test["valid"]) for test in row["tests"]],
        )
        for row in read_jsonl(require_external_dataset(f"schemas/{name}.jsonl"))
    ]


def load_conformance_cases():
    return _load_external_cases("json-schema-test-suite")


def load_benchmark_cases():
    return _load_external_cases("jsonschemabench-sample")


@dataclass
class Survey:
    schema_count: int = 0
    compile_errors: dict = field(
        default_factory=dict
    )  # these five map a schema's name to the reason or the texts
    not_strict: dict = field(default_factory=dict)
    rejects_valid: dict = field(default_factory=dict)
    accepts_invalid: dict = field(default_factory=dict)
    strict_allows_invalid: dict = field(default_factory=dict)

    @property
    def coverage(self):
        """The fraction of schemas that accept all their valid instances."""
        return 1 - (len(self.compile_errors) + len(self.rejects_valid)) / self.schema_count

    @property
    def strict_fraction(self):
        return 1 - (len(self.compile_errors) + len(self.not_strict)) / self.schema_count


@cache
def get_byte_table():
    """GPT-2's first 256 ids. The vocabulary affects xgrammar's compile time, but not the language."""
    table = load_real_tokenizer("gpt2").table
    return TokenTable(table.rows[:256], table.kinds[:256])


def compile_byte_grammar(schema, **options):
    return compile_grammar(
        load_real_tokenizer("gpt2"), json_schema=schema, table=get_byte_table(), stop_ids=(), **options
    )


def run_survey(cases, backend):
    survey = Survey(len(cases))
    for case in cases:
        try:
            grammar = compile_byte_grammar(case.schema, backend=backend, whitespace=case.whitespace)
        except GrammarError as error:
            survey.compile_errors[case.name] = str(error)
            continue
        # test_schemas.py shows that `strict` rejects exactly the schemas with an unenforced keyword.
        if grammar.unenforced:
            survey.not_strict[case.name] = [str(keyword) for keyword in grammar.unenforced]
        for text, valid in case.texts:
            if grammar.accepts(text) != valid:
                (survey.rejects_valid if valid else survey.accepts_invalid).setdefault(case.name, []).append(
                    text
                )
            if not valid and not grammar.unenforced and grammar.allows(text):
                survey.strict_allows_invalid.setdefault(case.name, []).append(text)
    return survey
