import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import SMOLLM2
from tests.tokens import chats, reference_tokenizers
from tests.tokens.real import load_real_tokenizer
from toolkit import hub
from toolkit.errors import LoadError, RequestError
from toolkit.tokens import load_tokenizer
from toolkit.tokens.packaged import get_packaged_file, packaged_folder
from toolkit.tokens.table import TokenKind

RANKS = [bytes([byte]) for byte in range(256)] + [b"ab"]
TIKTOKEN = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(RANKS))


def write_tokenizer_config(directory, **config):
    (directory / "tokenizer_config.json").write_text(json.dumps(config))


def add_bom_and_crlf(path):
    """Rewrite the file as a Windows editor saves it."""
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")


def test_mode_selects_between_hf_and_mistral_files(tmp_path):
    reference_tokenizers.write_tekken(tmp_path, 7)
    reference_tokenizers.write_byte_fallback(tmp_path)
    write_tokenizer_config(tmp_path, chat_template="[INST]{{ messages[0].content }}[/INST]")
    assert load_tokenizer(tmp_path).path.name == "tekken.json"
    assert load_tokenizer(tmp_path).mistral_chat
    assert load_tokenizer(tmp_path, mode="hf").path.name == "tokenizer.json"
    write_tokenizer_config(tmp_path, chat_template="<|im_start|>{{ messages[0].content }}")
    assert load_tokenizer(tmp_path).path.name == "tokenizer.json"  # a fine-tune with a format of its own
    assert load_tokenizer(tmp_path, mode="mistral").path.name == "tekken.json"
    with pytest.raises(LoadError, match="not a tokenizer of the mode 'mistral'"):
        load_tokenizer(tmp_path / "tokenizer.json", mode="mistral")


def test_sentencepiece_directory_uses_its_template(tmp_path):
    shutil.copy(get_packaged_file("mistral_common/data/tokenizer.model.v1"), tmp_path / "tokenizer.model")
    write_tokenizer_config(
        tmp_path, chat_template="{{ messages[0].content + eos_token }}", eos_token={"content": "</s>"}
    )
    assert load_tokenizer(tmp_path).encode_chat("red") == [1, 2760, 2]
    mistral = load_tokenizer(tmp_path, mode="mistral")
    assert mistral.decode(mistral.encode_chat("red")) == "[INST] red [/INST]"


def test_templates_and_added_tokens_are_read_from_config(tmp_path):
    size = reference_tokenizers.write_byte_fallback(tmp_path).get_vocab_size()
    named_templates = [
        {"name": "default", "template": " a{{ messages[0].content }}\n"},
        {"name": "tool_use", "template": "\nb{{ messages[0].content }}{{ tools | tojson }}"},
    ]
    extra_tokens = {str(size): {"content": "<late>", "special": True}}
    write_tokenizer_config(
        tmp_path, chat_template=named_templates, added_tokens_decoder=extra_tokens, eos_token="<|end|>"
    )
    tokenizer = load_tokenizer(tmp_path / "tokenizer.json")
    assert tokenizer.encode_chat("Hi") == tokenizer.encode_prompt(" aHi")
    assert tokenizer.encode_chat("Hi", [{}]) == tokenizer.encode_prompt("\nbHi[{}]")
    assert (tokenizer.marker_id("<late>"), tokenizer.eos_ids) == (size, (tokenizer.marker_id("<|end|>"),))
    (tmp_path / "chat_template.jinja").write_text(
        "{% generation %}{{ messages[0].content }}{% endgeneration %}"
    )
    assert load_tokenizer(tmp_path).encode_chat("Hi") == tokenizer.encode_prompt("Hi")


@pytest.mark.parametrize("default_path", ["chat_template.jinja", "additional_chat_templates/default.jinja"])
def test_named_template_files_equal_transformers(tmp_path, default_path):
    from transformers import PreTrainedTokenizerFast

    reference_tokenizers.write_byte_fallback(tmp_path)
    write_tokenizer_config(tmp_path, chat_template="superseded {{ messages[0].content }}")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / default_path).write_text(reference_tokenizers.read_template("smollm2"))
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(
        reference_tokenizers.read_template("qwen2_5")
    )
    (tmp_path / "additional_chat_templates/rag.jinja").write_text("unused")
    tokenizer, reference = load_tokenizer(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    messages = [chats.create_message("user", "Hi")]
    for tools in (None, chats.create_tools()):
        expected = reference.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
        assert tokenizer.encode_chat(messages, tools) == tokenizer.encode_prompt(expected)


def test_unused_ids_are_padding(tmp_path):
    reference_tokenizers.write_byte_fallback(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text(encoding="utf-8"))
    spec["added_tokens"] = spec["added_tokens"][:3]
    unused_id = spec["model"]["vocab"]["<s"]
    spec["model"]["vocab"]["<s"] += 2
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.kind(unused_id), tokenizer.kind(unused_id + 1)) == (
        TokenKind.PADDING,
        TokenKind.PADDING,
    )
    assert tokenizer.encode_prompt("</s><s") == [1, 2, unused_id + 2]


def test_bom_and_crlf_do_not_change_encoding(tmp_path):
    reference_tokenizers.write_byte_fallback(tmp_path)
    write_tokenizer_config(tmp_path, eos_token="<|end|>")
    (tmp_path / "chat_template.jinja").write_text("a\nb{{ messages[0].content }}{# the end -#}")
    tekken = reference_tokenizers.write_tekken(tmp_path, 7).rename(tmp_path / "Mistral.JSON")
    (tmp_path / "ranks.txt").write_text(TIKTOKEN)

    def encode_with_each_format():
        ranks = load_tokenizer(tmp_path / "ranks.txt", pattern=r".+", added_tokens={"</s>": 258})
        assert (ranks.eos_ids, ranks.kind(257)) == ((258,), TokenKind.PADDING)
        return [
            load_tokenizer(tmp_path).encode_chat("a"),
            load_tokenizer(tekken).encode("a"),
            ranks.encode("ab"),
        ]

    expected = encode_with_each_format()
    for path in tmp_path.iterdir():
        add_bom_and_crlf(path)
    assert encode_with_each_format() == expected


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", {}, "is not a tokenizer.json"),
        ("hello there", {}, "is not a tokenizer.json"),
        ('{"model": ', {}, "not a valid tokenizer.json"),
        ('{"hidden_size": 8}', {}, "not a valid tokenizer.json"),
        ("version https://git-lfs.github.com/spec/v1\n", {}, "git lfs pull"),
        ("{}", {"pattern": "."}, "for tiktoken files"),
        ("{}", {"mode": "slow"}, "mode must be one of"),
        (TIKTOKEN, {}, "pass pattern and added_tokens"),
        (TIKTOKEN, {"pattern": "("}, "not a valid regular expression"),
        (TIKTOKEN + "oops\n", {"pattern": "."}, "Line 258"),
        (TIKTOKEN + "eHl6 7\n", {"pattern": "."}, "same rank"),
        (TIKTOKEN[7:], {"pattern": "."}, "lacks a token for some byte"),
        (TIKTOKEN, {"pattern": ".", "added_tokens": {"<s>": 7}}, "with id 7"),
        (TIKTOKEN, {"pattern": ".", "added_tokens": ["<s>"]}, "needs an id and a text"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_invalid_file_raises_load_error(tmp_path, content, options, cause):
    (tmp_path / "file").write_text(content)
    with pytest.raises(LoadError, match=cause):
        load_tokenizer(tmp_path / "file", **options)


def test_pattern_that_skips_text_raises_request_error(tmp_path):
    (tmp_path / "file").write_text(TIKTOKEN)
    with pytest.raises(RequestError, match="skips part of the text"):
        load_tokenizer(tmp_path / "file", pattern=r"\w+").encode("a b")


def test_missing_source_raises_load_error(tmp_path):
    with pytest.raises(LoadError, match="has no tokenizer file"):
        load_tokenizer(tmp_path)
    for source in ("", tmp_path / "gone", str(tmp_path / "gone"), "./gone", "gone/tokenizer.json"):
        with pytest.raises(LoadError, match="no file or directory"):
            load_tokenizer(source)
    with pytest.raises(LoadError, match=r"has no file config\.json"):
        hub.fetch(tmp_path, "config.json")
    with pytest.raises(LoadError, match="there is no 'qwen'"):
        packaged_folder("qwen")


def test_loaded_tokenizer_is_returned_unchanged():
    assert load_tokenizer(load_real_tokenizer("gpt2")) is load_real_tokenizer("gpt2")


def test_offline_load_uses_cache_and_does_not_import_torch():
    expected = load_real_tokenizer("smollm2").encode_chat("Hi")
    script = f"""
import sys, toolkit as tk
assert tk.load_tokenizer({SMOLLM2!r}).encode_chat("Hi") == {expected}
assert not {{"torch", "transformers", "mistral_common"}} & set(sys.modules)
try:
    tk.load_tokenizer("tokenglass/not-cached")
except tk.TokenglassError as error:
    print(error)
"""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "is not a directory or a cached model" in run.stdout, run.stderr


@pytest.mark.parametrize("template", ["chatml.jinja", "", Path("chatml.jinja")])
def test_filename_as_chat_template_is_rejected(template):
    with pytest.raises(LoadError, match="the Jinja text itself"):
        load_tokenizer(SMOLLM2, chat_template=template)


def test_vocab_json_is_reported_as_having_no_model(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0, "model": 1}')
    with pytest.raises(LoadError, match="has no tokenizer model"):
        load_tokenizer(tmp_path / "vocab.json")
