import json
from dataclasses import replace
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.errors import LoadError
from toolkit.models.config_parser import HFConfig, parse_config
from toolkit.models.formats import MISTRAL_CONFIG_MAPPING, convert_mistral_params
from toolkit.models.presets import MODEL_PRESETS
from toolkit.models.registry import FAMILIES
from toolkit.models.rope import build_rope
from toolkit.models.weight_shapes import get_tensor_shapes
from toolkit_data import DATA

PUBLISHED_CONFIGS = json.loads((DATA / "recorded/model_configs.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("overrides", [{}, {"use_sliding_window": True}])
def test_defaults_equal_those_of_transformers(family, overrides):
    from transformers import AutoConfig

    expected = AutoConfig.for_model(family, **overrides).to_dict()
    actual = parse_config({"model_type": family} | overrides)
    # test_family_formats.py compares the family's own settings.
    assert actual == replace(parse_config(expected), family_settings=actual.family_settings)
    assert actual.eps == expected["rms_norm_eps"]


# Gemma and Qwen3.5 have their own rotary classes, which test_families.py covers.
@pytest.mark.parametrize(
    "name", [name for name in MODEL_PRESETS if not name.startswith(("Gemma", "Qwen3.5"))]
)
def test_rope_of_each_preset_matches_transformers(name):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    raw = json.loads(json.dumps(MODEL_PRESETS[name]))
    config = parse_config(raw)
    actual = build_rope(config.rope, config.query_scaling, config.heads.head_dim, 20_000, torch.device("cpu"))
    positions = torch.tensor([0, 1, 8191, 16384, 19_999])
    cos, sin = LlamaRotaryEmbedding(AutoConfig.for_model(**raw))(torch.zeros(1), positions[None])
    half = config.heads.head_dim // 2
    torch.testing.assert_close(
        actual.cos_sin[positions], torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
    )


@pytest.mark.parametrize(
    ("name", "fixture_name"),
    [
        ("Ministral-8B", "Ministral-8B-Instruct-2410"),
        ("Mistral-Small-3.1-24B", "Mistral-Small-3.1-24B-Instruct-2503"),
        ("Ministral-3-8B", "Ministral-3-8B-Instruct-2512"),
        ("Qwen3-8B-FP8", "Qwen3-8B-FP8"),
    ],
)
def test_presets_match_the_published_configs(name, fixture_name):
    actual, expected = MODEL_PRESETS[name], PUBLISHED_CONFIGS[fixture_name]
    common_keys = (set(actual) & set(expected)) - {"eos_token_id"}
    assert len(common_keys) >= 9
    assert {key: actual[key] for key in common_keys} == {key: expected[key] for key in common_keys}


def test_ministral_has_its_published_size():
    shapes = get_tensor_shapes(parse_config(MODEL_PRESETS["Ministral-8B"]), with_lm_head=True)
    assert sum(map(prod, shapes.values())) == PUBLISHED_CONFIGS["Ministral-8B-Instruct-2410"]["parameters"]


def test_yarn_extends_max_positions():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert parse_config(MODEL_PRESETS["Qwen3-8B"] | {"rope_scaling": yarn}).max_positions == 131072


def test_yarn_attn_factor_of_deepseek_r1_qwen3_cancels_the_default_amplitude():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = parse_config(
        MODEL_PRESETS["Qwen3-8B"] | {"rope_scaling": yarn | {"attn_factor": 0.8782488562869419}}
    )
    rope = build_rope(config.rope, None, config.heads.head_dim, 100, torch.device("cpu"))
    torch.testing.assert_close(torch.hypot(*rope.cos_sin.chunk(2, dim=1)), torch.ones(100, 64))


def test_rope_scaling_added_to_a_version_5_config_keeps_rope_theta():
    from transformers import AutoConfig

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    saved = AutoConfig.for_model(**MODEL_PRESETS["Qwen3-8B"]).to_dict()
    assert "rope_theta" not in saved
    rope = parse_config(saved | {"rope_scaling": yarn}).rope
    assert (rope.rope_type, rope.factor, rope.rope_theta) == ("yarn", 4.0, 1_000_000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "deepseek_v3"},
            "'deepseek_v3' is not supported; expected one of: .*llama, mistral, .*qwen2",
        ),
        ({"model_type": "mistral3"}, "text_config"),
        (
            {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}},
            "'mistral4' is not supported",
        ),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "architectures='Qwen3ForSequence"),
        ({"hidden_size": 10**30}, "hidden_size is invalid"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu' is not implemented"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_scaling": {"mrope_section": [1, 2]}}, "mrope_section"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "needs low_freq_factor"),
        ({"rope_scaling": {"factor": 4.0}}, "factor=4.0 but no rope_type"),
        (
            {"rope_scaling": {"type": "linear", "factor": 2, "attn_factor": 0.5}},
            "attn_factor applies to yarn",
        ),
        ({"dual_chunk_attention_config": {"chunk_size": 1}}, "dual_chunk_attention_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method='awq'"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt='e5m2'"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}},
            "weight_block_size=64",
        ),
        ({"layer_types": ["linear_attention"] * 36}, "layer_types='linear_attention'"),
        ({"layer_types": ["full_attention"]}, "1 entries for 36 layers"),
        ({"layer_types": ["sliding_attention"] * 36}, "no sliding_window"),
        ({"num_key_value_heads": 5}, "not divisible"),
        ({"head_dim": 33}, "head_dim=33"),
        ({"hidden_size": "wide"}, "hidden_size is invalid"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is invalid"),
        ({"sliding_window": -1}, "setting sliding_window is invalid"),
    ],
)
def test_unsupported_setting_error_names_the_setting(changes, message):
    with pytest.raises(LoadError, match=message):
        parse_config(MODEL_PRESETS["Qwen3-8B"] | changes)


KEYS = st.sampled_from(
    [
        *HFConfig.model_fields,
        *MISTRAL_CONFIG_MAPPING,
        "model_type",
        "rope_scaling",
        "rope_type",
        "factor",
        "yarn",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | st.sampled_from(["yarn", "mistral3", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)
PARAMS = {
    "dim": 8,
    "n_layers": 2,
    "n_heads": 2,
    "hidden_dim": 8,
    "norm_eps": 1e-5,
    "vocab_size": 9,
    "rope_theta": 9,
}


@given(st.dictionaries(KEYS, VALUES, max_size=2), st.booleans())
@settings(derandomize=True, deadline=None, max_examples=300)
def test_arbitrary_config_parses_or_raises_a_single_line_error(changes, use_mistral_format):
    try:
        config = parse_config(
            convert_mistral_params(PARAMS | changes)
            if use_mistral_format
            else MODEL_PRESETS["Qwen3-8B"] | changes
        )
    except LoadError as error:
        assert "\n" not in str(error)
    else:
        assert len(config.windows) == config.layers
