"""The group `instruments` of the reported faults."""

import pytest
from pydantic import BaseModel
from tokenizers import AddedToken
from transformers import AutoTokenizer

import toolkit as tk
from tests.support import SMOLLM2


class Product(BaseModel):
    item: str
    price: int


@pytest.fixture(scope="module")
def extended_tokenizer(tmp_path_factory):
    directory, library = tmp_path_factory.mktemp("tokenizer"), AutoTokenizer.from_pretrained(SMOLLM2)
    library.add_tokens(["đen", AddedToken("Quorvel", lstrip=True), AddedToken("Zorvat", rstrip=True)])
    library.save_pretrained(directory)
    return tk.load_tokenizer(directory)


def test_added_word_read_as_notation(extended_tokenizer):
    problems = " ".join(trap.problem for trap in tk.audit_tokenizer(extended_tokenizer).traps)
    assert "an added token's letters read as byte-level notation at 1 id" in problems
    assert "unexplained" not in problems


@pytest.mark.parametrize("text", ["ask Quorvel now", "ask Zorvat  now"])
def test_lstrip_added_word(extended_tokenizer, text):
    assert extended_tokenizer.decode(extended_tokenizer.encode_continuation(text)) == text
    assert tk.trace_grammar(extended_tokenizer, choices=[text], text=text).ok


def test_trace_rejects_compact_json():
    text = Product(item="a, b", price=3).model_dump_json()
    assert (
        "whitespace rule is the only cause"
        in tk.trace_grammar(SMOLLM2, json_schema=Product, text=text).finding
    )
    for whitespace in ("any", 2):
        assert tk.trace_grammar(SMOLLM2, json_schema=Product, text=text, whitespace=whitespace).ok
    escaped = tk.trace_grammar(SMOLLM2, json_schema=Product, text='{"item":"a","price":3.5}')
    assert not escaped.ok and "only cause" not in escaped.finding


def test_trace_ok_on_changed_values(engine):
    prompt = "Extract the item and its price as JSON: The book costs 19.99 dollars."
    trace = tk.trace_grammar(engine, prompt=prompt, json_schema=Product, temperature=0, max_tokens=24)
    assert (
        not trace.ok and "inside the value of $.price" in trace.finding and "instead of `.`" in trace.finding
    )
