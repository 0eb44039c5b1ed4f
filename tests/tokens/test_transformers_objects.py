"""Every instrument, and the engine, accepts a transformers tokenizer object."""

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer
from transformers.tokenization_mistral_common import MistralCommonBackend

import toolkit as tk
from tests.support import SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import LoadError

CHAT = [{"role": "user", "content": "Is 2024 a leap year? 🦊"}]


@pytest.fixture(scope="module")
def library():
    return AutoTokenizer.from_pretrained(SMOLLM2)


def test_ids_equal_those_of_the_modified_object():
    library = AutoTokenizer.from_pretrained(SMOLLM2)
    library.add_tokens(["leap year"])
    library.chat_template = {"default": "{{ messages[0].content }}{{ eos_token }}"}
    tokenizer = tk.load_tokenizer(library)
    assert tokenizer.encode_chat(CHAT) == library.apply_chat_template(CHAT, return_dict=False)
    assert len(library) - 1 in tokenizer.encode_chat(CHAT)
    assert tokenizer.eos_ids == (library.eos_token_id,)


def test_mistral_backend_keeps_its_chat_format():
    library = MistralCommonBackend(load_real_tokenizer("sentencepiece").path)
    assert tk.load_tokenizer(library).encode_chat(CHAT) == library.apply_chat_template(
        CHAT, return_dict=False
    )


def test_python_tokenizer_is_rejected():
    with pytest.raises(LoadError, match="ByT5Tokenizer has no `backend_tokenizer`"):
        tk.load_tokenizer(ByT5Tokenizer())


@pytest.mark.parametrize("options", [{"revision": "main"}, {"pattern": "a"}, {"mode": "mistral"}])
def test_inapplicable_option_is_rejected(library, options):
    with pytest.raises(LoadError, match="mode"):
        tk.load_tokenizer(library, **options)


def test_traces(library):
    assert tk.trace_grammar(library, regex="[0-9]+", text="4.75").ending.offset == 1
    assert len(tk.trace_stream(library, text="one two", chunks=["one t", "wo"]).cuts) == 1


def test_diff(library):
    assert tk.diff_tokenizers(library, SMOLLM2, texts=["Hello"]).ok


def test_audit_checks_the_object_itself():
    library = AutoTokenizer.from_pretrained(SMOLLM2, chat_template="{{ raise_exception('no') }}")
    assert [check.problem for check in tk.audit_tokenizer(library, only="chat").traps] == [
        "fails on a plain chat"
    ]


def test_engine(library):
    expected = library.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    with tk.Engine(SMOLLM2, tokenizer=library, kv_cache_tokens=256, backend="torch") as engine:
        assert engine.prepare_chat(CHAT).prompt_ids == expected
