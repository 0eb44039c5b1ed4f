"""GGUF vocabularies, against the tokenizers that they were converted from."""

import json
from contextlib import suppress

import pytest
from gguf import GGUFWriter
from sentencepiece import SentencePieceProcessor
from tokenizers import ByteLevelBPETokenizer

import toolkit as tk
from tests.support import require_external_dataset
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import LoadError, RequestError
from toolkit.instruments.diff.text import load_edge_case_texts
from toolkit.tokens.gguf_file import GgufTokenType

TEXT = "In 2024, it's 12345 times 12345."
TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"


def write_gguf(path, template=None, **fields):
    writer = GGUFWriter(path, "llama")
    add_by_type = {
        str: writer.add_string,
        list: writer.add_array,
        bool: writer.add_bool,
        int: writer.add_uint32,
    }
    for key, value in fields.items():
        add_by_type[type(value)](f"tokenizer.ggml.{key}", value)
    if template:
        writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def get_bpe_fields(library):
    ids = library.get_vocab()
    added = library.get_added_tokens_decoder()
    types = dict.fromkeys(range(len(ids)), 1) | {i: 3 if token.special else 4 for i, token in added.items()}
    return {
        "model": "gpt2",
        "tokens": sorted(ids, key=ids.get),
        "token_type": list(types.values()),
        "merges": [" ".join(pair) for pair in json.loads(library.to_str())["model"]["merges"]],
    }


def assert_equal_ids(converted, source):
    compared_count = 0
    for text in load_edge_case_texts():
        with suppress(RequestError):  # SmolLM2 has no token for some bytes
            assert converted.encode(text) == source.encode(text), text
            compared_count += 1
    assert compared_count > 50


@pytest.fixture(scope="module")
def library():
    library = ByteLevelBPETokenizer()
    library.train_from_iterator([TEXT] * 3, special_tokens=["<s>", "</s>"], show_progress=False)
    library.add_tokens(["<think>"])
    return library


@pytest.fixture
def write_small_gguf(library, tmp_path):
    defaults = get_bpe_fields(library) | {"pre": "gpt-2", "bos_token_id": 0, "eos_token_id": 1}
    return lambda **fields: write_gguf(tmp_path / "model.gguf", **defaults | fields)


def test_kinds_template_and_bos(write_small_gguf, library):
    tokenizer = tk.load_tokenizer(write_small_gguf(template=TEMPLATE, add_bos_token=True))
    assert tokenizer.encode_chat(TEXT) == [0, *library.encode(TEXT).ids, 1]
    assert [tokenizer.kind(tokenizer.marker_id(text)) for text in ("</s>", "<think>")] == ["control", "added"]


def test_diff_finds_a_wrong_pre_tokenizer(write_small_gguf):
    source = tk.load_tokenizer(write_small_gguf())
    diff = tk.diff_tokenizers(source, write_small_gguf(pre="default"), texts=[TEXT])
    assert not diff.vocabulary.groups
    assert len(diff.text.divergences) == 1


def test_unknown_pre_tokenizer_needs_a_pattern(write_small_gguf):
    path = write_small_gguf(pre="future")
    with pytest.raises(LoadError, match="unknown pre-tokenizer 'future'"):
        tk.load_tokenizer(path)
    assert len(tk.load_tokenizer(path, pattern=".").encode(TEXT)) == len(TEXT)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": "bert"}, "of the type 'bert'"),
        ({"token_type": [1]}, "differ in length"),
        ({"tokens": "a"}, "tokenizer.ggml.tokens"),
        ({"merges": ["absent pair"]}, "Cannot build an encoder"),
    ],
)
def test_invalid_vocabulary_is_rejected(write_small_gguf, fields, message):
    with pytest.raises(LoadError, match=message):
        tk.load_tokenizer(write_small_gguf(**fields))


def test_truncated_file_is_rejected(write_small_gguf):
    path = write_small_gguf(template=TEMPLATE)
    content = path.read_bytes()
    for size in [*range(4, len(content), 401), len(content) - 5]:
        path.write_bytes(content[:size])
        with pytest.raises(LoadError, match="truncated"):
            tk.load_tokenizer(path)


def test_gpt2_equals_its_source():
    converted = tk.load_tokenizer(require_external_dataset("gguf/ggml-vocab-gpt-2.gguf"))
    assert tk.diff_tokenizers(load_real_tokenizer("gpt2"), converted).ok


@pytest.mark.slow
def test_llama2_and_its_audit():
    converted = tk.load_tokenizer(require_external_dataset("gguf/ggml-vocab-llama-spm.gguf"))
    # llama.cpp's own test vectors
    assert converted.encode_prompt("Hello, world!") == [1, 15043, 29892, 3186, 29991]
    assert converted.encode(" this is 🦙.cpp") == [29871, 445, 338, 29871, 243, 162, 169, 156, 29889, 8223]
    assert "single-id decode" in [check.name for check in tk.audit_tokenizer(converted).traps]


def test_sentencepiece_equals_its_source(tmp_path):
    source = load_real_tokenizer("sentencepiece")
    model = SentencePieceProcessor(model_file=str(source.path))
    ids = range(model.vocab_size())
    tests = {"UNKNOWN": model.is_unknown, "CONTROL": model.is_control, "BYTE": model.is_byte}
    types = [next((GgufTokenType[k].value for k, test in tests.items() if test(i)), 1) for i in ids]
    fields = {"tokens": [*map(model.id_to_piece, ids)], "scores": [*map(model.get_score, ids)]}
    converted = tk.load_tokenizer(write_gguf(tmp_path / "a.gguf", model="llama", token_type=types, **fields))
    assert converted.table.rows == source.table.rows
    assert_equal_ids(converted, source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("smollm2", {"pre": "smollm"}),
        ("llama3", {"pre": "llama-bpe"}),
        ("qwen3", {"pre": "qwen2", "normalizer.nfc": True}),
    ],
)
def test_pre_tokenizer_equals_its_source(name, fields, tmp_path):
    source = load_real_tokenizer(name)
    path = write_gguf(tmp_path / "model.gguf", **get_bpe_fields(source.codec.library), **fields)
    assert_equal_ids(tk.load_tokenizer(path), source)
