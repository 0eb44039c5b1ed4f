import pytest

from tests.tokens import reference_tokenizers
from tests.tokens.real import load_real_tokenizer, load_with_template
from toolkit.errors import RequestError
from toolkit.tokens import load_tokenizer
from toolkit.tokens.dialect import detect_layout
from toolkit.tokens.formats.catalog import HERMES, MISTRAL_LIST
from toolkit.tokens.layout import Layout, Marker, ReasoningFormat
from toolkit.tokens.packaged import get_packaged_file

THINK = (Marker("<think>", 151667), Marker("</think>", 151668))
MULTI_TOKEN_THINK = (Marker("<think>"), Marker("</think>"))


def detect_reasoning(tokenizer, messages="Hi", parser="auto", **settings):
    prompt = tokenizer.encode_chat(messages, **settings)
    return detect_layout(tokenizer, prompt, reasoning_parser=parser, tools=False).thinking


def detect_calls(tokenizer, **options):
    return detect_layout(tokenizer, [], tools=True, **options).calling


def create_prefill_chat(text):
    return [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]


def test_qwen3_reasoning_is_enabled_by_default():
    qwen3 = load_real_tokenizer("qwen3")
    assert (
        detect_reasoning(qwen3) == detect_reasoning(qwen3, "<think> or </think>") == ReasoningFormat(*THINK)
    )
    assert detect_reasoning(qwen3, enable_thinking=False) is None
    assert detect_reasoning(qwen3, parser="none") is None
    assert detect_reasoning(qwen3, create_prefill_chat("The answer"), continue_final_message=True) is None


def test_template_or_prompt_can_open_reasoning():
    assert detect_reasoning(
        load_with_template("qwen3", reference_tokenizers.read_template("qwen3_thinking_2507"))
    ) == ReasoningFormat(*THINK, True)
    qwen3 = load_real_tokenizer("qwen3")
    prompt = qwen3.encode_prompt("<think>a</think><|im_end|><think>\nSo far")
    assert detect_layout(qwen3, [*prompt, len(qwen3) + 5], tools=False) == Layout(
        ReasoningFormat(*THINK, True)
    )


def test_markers_may_be_byte_sequences():
    smollm2 = load_real_tokenizer("smollm2")
    assert detect_reasoning(smollm2) is None
    assert detect_reasoning(smollm2, "<think>", "think") == ReasoningFormat(*MULTI_TOKEN_THINK)
    opened = detect_reasoning(smollm2, create_prefill_chat("<think>Hm"), "think", continue_final_message=True)
    assert opened == ReasoningFormat(*MULTI_TOKEN_THINK, True)
    qwen3_style = load_with_template("smollm2", reference_tokenizers.read_template("qwen3_v2"))
    assert detect_reasoning(qwen3_style) == ReasoningFormat(*MULTI_TOKEN_THINK)
    assert detect_reasoning(qwen3_style, enable_thinking=False) is None


def test_mistral_supports_reasoning_from_version_13(tmp_path):
    assert detect_reasoning(load_real_tokenizer("tekken")) is None
    tokenizer = load_tokenizer(reference_tokenizers.write_tekken(tmp_path, 13))
    tags = [Marker(tag, tokenizer.marker_id(tag)) for tag in ("[THINK]", "[/THINK]")]
    assert detect_reasoning(tokenizer) == detect_reasoning(tokenizer, "[THINK]") == ReasoningFormat(*tags)
    assert detect_layout(tokenizer, tokenizer.encode_prompt("[INST]Hi[/INST][THINK]So")).thinking.opened


@pytest.mark.parametrize(("name", "token"), [("tekken", 9), ("sentencepiece", 5)])
def test_mistral_v3_uses_list_format(name, token):
    assert detect_calls(load_real_tokenizer(name)) == MISTRAL_LIST.bind_tokens({"[TOOL_CALLS]": token}.get)


@pytest.mark.parametrize(("version", "form"), [(7, "list"), (11, "named-with-id"), (13, "named")])
def test_mistral_call_format_by_version(tmp_path, version, form):
    tokenizer = load_tokenizer(reference_tokenizers.write_tekken(tmp_path, version))
    call_format = detect_calls(tokenizer)
    assert (call_format.name, call_format.form) == ("mistral", form)
    assert all(marker.id == tokenizer.marker_id(marker.text) is not None for marker in call_format.markers)


@pytest.mark.parametrize("template", ["qwen3_v2", "qwen2_5", "qwen3_instruct_2507", "smollm3"])
def test_qwen_uses_tagged_format(template):
    expected = HERMES.bind_tokens({"<tool_call>": 151657, "</tool_call>": 151658}.get)
    assert detect_calls(load_with_template("qwen3", reference_tokenizers.read_template(template))) == expected


@pytest.mark.parametrize(("template", "form"), [("mistral_nemo", "list"), ("mistral_medium_3_5", "named")])
def test_mistral_call_format_in_jinja_templates(template, form):
    assert (
        detect_calls(load_with_template("tekken", reference_tokenizers.read_template(template))).form == form
    )


def test_format_without_tool_support_uses_tagged_format():
    mistral_v1 = load_tokenizer(get_packaged_file("mistral_common/data/tokenizer.model.v1"))
    for tokenizer in (*map(load_real_tokenizer, ["smollm2", "llama3", "gpt2"]), mistral_v1):
        assert detect_calls(tokenizer) == HERMES
        assert detect_layout(tokenizer, [], tools=False).calling is None


@pytest.mark.parametrize("template", ["inkling", "minicpm5", "muse_spark"])
def test_unsupported_call_format_is_rejected_unless_a_call_is_required(template):
    tokenizer = load_with_template("llama3", reference_tokenizers.read_template(template))
    with pytest.raises(RequestError, match='tool_choice must be "required"'):
        detect_calls(tokenizer)
    assert detect_calls(tokenizer, must_call=True) == HERMES


def test_mistral_v2_uses_list_format():
    tokenizer = load_tokenizer(
        get_packaged_file("mistral_common/data/mistral_instruct_tokenizer_240216.model.v2")
    )
    assert detect_calls(tokenizer).form == "list"
