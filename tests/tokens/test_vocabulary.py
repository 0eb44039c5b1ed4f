"""Every id's bytes, and plain text's ids, against the upstream libraries."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support import FIELD_CASES
from tests.tokens import reference_tokenizers
from tests.tokens.real import LOSSLESS_TOKENIZERS, LOSSY_TOKENIZERS, load_real_tokenizer
from toolkit.errors import RequestError
from toolkit.tokens import load_tokenizer
from toolkit.tokens.packaged import get_packaged_file
from toolkit.tokens.table import TokenKind

SPECIAL_TOKEN_TEXTS = [
    "<|im_end|>",
    "<think>",
    "</s>",
    "<s>",
    "[INST]",
    "<|eot_id|>",
    "<|endoftext|>",
    "<unk>",
]
FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "the",
    "ab",
    "'s",
    "2024",
    "🦊",
    "齉",
    "e\u0301",
    "ﬁ",
    "▁",
    "<0x41>",
]
CHARACTERS = st.characters(min_codepoint=32, max_codepoint=0x2FFF)
TEXTS = st.lists(st.sampled_from(SPECIAL_TOKEN_TEXTS + FRAGMENTS) | CHARACTERS, max_size=12).map("".join)
property_settings = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def join_token_bytes(tokenizer, ids):
    return b"".join(map(tokenizer.token_bytes, ids))


def test_every_id_of_tekken():
    tokenizer, reference = (
        load_real_tokenizer("tekken"),
        reference_tokenizers.load_mistral_tokenizer("tekken").instruct_tokenizer.tokenizer,
    )
    assert list(tokenizer.table.rows) == [b""] * 1000 + [
        reference._model.decode_single_token_bytes(rank) for rank in range(130072)
    ]
    assert list(tokenizer.table.kinds) == [TokenKind.CONTROL] * 1000 + [TokenKind.TEXT] * 130072
    assert [tokenizer.table.name(token) for token in range(1000)] == reference.vocab()[:1000]
    assert {type(name) for name in tokenizer.table.control_names.values()} == {str}


@pytest.mark.parametrize(
    "file", ["tokenizer.model.v1", "*_240216.model.v2", "*_240323.model.v3", "*_241114.model.v7"]
)
def test_every_id_of_sentencepiece(file):
    path = next(get_packaged_file("mistral_common/data").glob(file))
    tokenizer, reference = (
        load_tokenizer(path),
        MistralTokenizer.from_file(path).instruct_tokenizer.tokenizer._model,
    )
    prefix_id = reference.piece_to_id("x")  # keeps a leading space from being removed as the dummy prefix
    for token in range(reference.vocab_size()):
        if reference.is_control(token) or reference.is_unknown(token):
            expected = (TokenKind.CONTROL, b"")
        elif reference.is_byte(token):
            expected = (TokenKind.TEXT, bytes([token - reference.piece_to_id("<0x00>")]))
        else:
            expected = (TokenKind.TEXT, reference.decode([prefix_id, token])[1:].encode())
        assert (tokenizer.kind(token), tokenizer.token_bytes(token)) == expected
    assert (len(tokenizer), tokenizer.bos_id, tokenizer.eos_ids, tokenizer.lossy) == (
        reference.vocab_size(),
        1,
        (2,),
        False,
    )


@pytest.mark.parametrize(("name", "added"), [("qwen3", 26), ("llama3", 256)])
def test_every_id_of_the_tiktoken_models(name, added):
    tokenizer, reference = load_real_tokenizer(name), reference_tokenizers.load_tiktoken_encoding(name)
    assert len(tokenizer) == reference.n_vocab + added
    assert tokenizer.table.rows[: reference.n_vocab] == reference.decode_tokens_bytes(
        range(reference.n_vocab)
    )
    assert set(tokenizer.table.kinds[: reference.n_vocab]) == {TokenKind.TEXT}


def test_added_tokens_are_controls_or_markers():
    qwen3 = load_real_tokenizer("qwen3")
    for added in reference_tokenizers.QWEN3["added_tokens"]:
        expected = (TokenKind.CONTROL, b"") if added["special"] else (TokenKind.ADDED, added["text"].encode())
        assert (qwen3.kind(added["id"]), qwen3.token_bytes(added["id"])) == expected
        assert qwen3.marker_id(added["text"]) == added["id"]
    assert qwen3.marker_id("the") is None
    assert load_real_tokenizer("llama3").marker_id("<|eot_id|>") == 128009


@pytest.mark.parametrize("name", ["smollm2", "gpt2"])
def test_every_id_of_the_byte_level_models(name):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer, reference = load_real_tokenizer(name), reference_tokenizers.load_transformers_tokenizer(name)
    alphabet, controls = bytes_to_unicode(), reference.added_tokens_decoder
    assert len(tokenizer) == len(reference)
    assert tokenizer.table.control_names == {token: added.content for token, added in controls.items()}
    for piece, token in reference.get_vocab().items():
        assert "".join(alphabet[byte] for byte in tokenizer.token_bytes(token)) == (
            "" if token in controls else piece
        )


def encode_upstream(name, text):
    if name in ("tekken", "sentencepiece"):
        return reference_tokenizers.load_mistral_tokenizer(name).instruct_tokenizer.tokenizer.encode(
            text, bos=False, eos=False
        )
    if name in reference_tokenizers.TIKTOKEN_FILES:
        normalized_text = unicodedata.normalize("NFC", text) if name == "qwen3" else text
        return reference_tokenizers.load_tiktoken_encoding(name).encode_ordinary(normalized_text)
    return reference_tokenizers.load_transformers_tokenizer(name).encode(
        text, add_special_tokens=False, split_special_tokens=True
    )


@pytest.mark.parametrize("name", LOSSLESS_TOKENIZERS)
@property_settings
@given(text=TEXTS)
def test_plain_text_equals_upstream_and_has_no_special_tokens(name, text):
    tokenizer = load_real_tokenizer(name)
    assert tokenizer.encode(text) == encode_upstream(name, text)
    continuation = tokenizer.encode_continuation(text)
    assert join_token_bytes(tokenizer, continuation) == text.encode()
    assert {tokenizer.kind(token) for token in continuation + tokenizer.encode(text)} <= {TokenKind.TEXT}


@pytest.mark.parametrize("name", ["qwen3", "llama3", "smollm2", "gpt2"])
@property_settings
@given(text=TEXTS)
def test_raw_prompt_equals_transformers(name, text):
    assert load_real_tokenizer(name).encode_prompt(text) == reference_tokenizers.load_transformers_tokenizer(
        name
    ).encode(text)


@pytest.mark.parametrize("name", ["tekken", "sentencepiece", "llama3"])
def test_raw_prompt_has_one_bos(name):
    tokenizer = load_real_tokenizer(name)
    bos = tokenizer.table.name(tokenizer.bos_id)
    expected = [tokenizer.bos_id, *tokenizer.encode("Hi")]
    assert tokenizer.encode_prompt("Hi") == tokenizer.encode_prompt(bos + "Hi") == expected


@pytest.mark.parametrize(
    ("name", "prompt"), [("tekken", "[INST]Hi[/INST]"), ("sentencepiece", "[INST] Hi[/INST]")]
)
def test_raw_prompt_reproduces_mistral_chat(name, prompt):
    chat = reference_tokenizers.encode_with_mistral_common(
        reference_tokenizers.load_mistral_tokenizer(name), [{"role": "user", "content": "Hi"}]
    )
    assert load_real_tokenizer(name).encode_prompt(prompt) == chat


@pytest.mark.parametrize("legacy", [False, True])
def test_byte_fallback_bpe(tmp_path, legacy):
    reference = reference_tokenizers.write_byte_fallback(tmp_path, legacy)
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.lossy, tokenizer.prefix_space, tokenizer.bos_id, tokenizer.eos_ids) == (
        False,
        True,
        1,
        (2,),
    )
    kinds = [tokenizer.kind(reference.token_to_id(text)) for text in ("<|end|>", "<think>", "abba")]
    assert kinds == [TokenKind.CONTROL, TokenKind.ADDED, TokenKind.TEXT]
    for prompt in ["ab 🦊", "a</s>ab", "</s>a", "a<|end|>  b<think> a", "b abba a"]:
        assert tokenizer.encode_prompt(prompt) == reference.encode(prompt).ids
    for text in ["ab", " ab  🦊", "▁a▁", "<s><think>", "<0x41>", "babbab"]:  # merges alone would build <s>
        assert join_token_bytes(tokenizer, tokenizer.encode_continuation(text)) == text.encode()
    assert tokenizer.decode(tokenizer.encode("ab <s> 🦊")) == "ab <s> 🦊"


def test_tiktoken_file_equals_its_tokenizer_json():
    tokenizer = load_tokenizer(
        get_packaged_file(reference_tokenizers.QWEN3["ranks_file"]),
        pattern=reference_tokenizers.QWEN3["regex"],
        added_tokens=reference_tokenizers.QWEN3["added_tokens"],
        normalizer="NFC",
        chat_template=reference_tokenizers.read_template("qwen3_v2"),
    )
    reference = load_real_tokenizer("qwen3")
    assert (tokenizer.table.rows, tokenizer.table.kinds) == (reference.table.rows, reference.table.kinds)
    assert tokenizer.encode_chat("e\u0301 <think> 🦊") == reference.encode_chat("e\u0301 <think> 🦊")
    assert 151645 in tokenizer.eos_ids


@pytest.mark.parametrize("name", LOSSY_TOKENIZERS)
def test_unigram_and_wordpiece_load_as_lossy(name):
    tokenizer, reference = (
        load_real_tokenizer(name),
        reference_tokenizers.load_transformers_tokenizer(name).backend_tokenizer,
    )
    text = "unbelievably small tokenizers"
    assert tokenizer.lossy
    assert tokenizer.encode(text) == reference.encode(text, add_special_tokens=False).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert not {*tokenizer.eos_ids, tokenizer.bos_id} & set(tokenizer.encode("a </s> <s> [CLS]"))


@pytest.mark.parametrize("method", ["encode", "encode_continuation", "encode_prompt", "encode_chat"])
def test_unencodable_text_raises_request_error(method):
    with pytest.raises(RequestError, match=r"cannot encode U\+0004"):
        getattr(load_real_tokenizer("smollm2"), method)("é\x04b")
    with pytest.raises(RequestError, match=r"cannot encode U\+40000: .* 0xf1"):
        getattr(load_real_tokenizer("smollm2"), method)("é\U00040000")
    for name in ("tekken", "sentencepiece", "smollm2"):
        with pytest.raises(RequestError, match=r"lone surrogate U\+D83E"):
            getattr(load_real_tokenizer(name), method)("a\ud83e")


@pytest.mark.parametrize("method", ["encode", "encode_chat"])
def test_long_whitespace_run_is_encoded_or_rejected(method):
    try:
        ids = getattr(load_real_tokenizer("tekken"), method)(" " * 1_100_000 + "x")
    except RequestError as error:
        assert "Regex error" in str(error)
    else:
        assert len(join_token_bytes(load_real_tokenizer("tekken"), ids)) == 1_100_001


def test_decode():
    v1 = load_tokenizer(get_packaged_file("mistral_common/data/tokenizer.model.v1"))
    assert v1.decode([1, 2760, 285, 1142, 2]) == "red fox"
    assert v1.decode(FIELD_CASES["byte-fallback-rewrites-past"]["input"]["output_ids"]) == "A\ufffd red"
    for token in (-1, len(v1)):
        with pytest.raises(RequestError, match="has no id"):
            v1.decode([token])


def test_tekken_encodes_escaped_control_character():
    text = FIELD_CASES["hf-vs-mistral-common"]["input"]["text"]
    assert load_real_tokenizer("tekken").encode(text) == [1662, 1022, 1092, 1110]
