"""Logits against transformers, on small checkpoints whose scalings and windows apply within 70 tokens."""

import math

import pytest
import torch
from safetensors.torch import load_file

from tests.models.oracle import (
    IDS,
    MINISTRAL3,
    YARN,
    assert_same,
    compute_hf_logits,
    compute_logits,
    dequantize_checkpoint,
    edit_json,
    edit_tensors,
    load_reference_model,
    shares_lm_head,
    write_small_checkpoint,
)
from tests.support import SMOLLM2
from toolkit import hub

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
UNALIGNED_SIZES = {"hidden_size": 192, "intermediate_size": 320, "head_dim": 64}  # not multiples of 128

MODELS = {
    "llama 3": ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "llama, tied, with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama, linear scaling": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama ignores a window": ("llama", {"sliding_window": 5}),
    "qwen2.5": ("qwen2", {"sliding_window": 5, "use_sliding_window": False}),
    "qwen2.5, upper windows": (
        "qwen2",
        {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1},
    ),
    "qwen2.5, yarn": (
        "qwen2",
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}},
    ),
    "qwen3": ("qwen3", {"shards": 3}),
    "qwen3, biases, fp16": ("qwen3", {"attention_bias": True, "torch_dtype": "float16"}),
    "mistral, one window": ("mistral", {"sliding_window": 7}),
    "mistral small 3.1": ("mistral", {"vision": True}),
    "ministral": ("ministral", {"sliding_window": 7, "num_hidden_layers": 5}),
    "ministral, typed as mistral": ("ministral", {"sliding_window": 7, "model_type": "mistral"}),
    "ministral 3": ("ministral3", MINISTRAL3),
    "ministral 3, tied": ("ministral3", MINISTRAL3 | {"tie_word_embeddings": True}),
}
MISTRAL_MODELS = [name for name, (family, _) in MODELS.items() if "istral" in family]


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers(tmp_path, name):
    family, settings = MODELS[name]
    model_directory = write_small_checkpoint(tmp_path, family, **settings)
    assert_same(compute_logits(load_reference_model(model_directory)), compute_hf_logits(model_directory))


@pytest.mark.parametrize("name", MISTRAL_MODELS)
def test_mistral_format_matches_transformers_on_the_hf_equivalent(tmp_path, name):
    family, settings = MODELS[name]
    mistral_directory = write_small_checkpoint(
        tmp_path / "mistral", family, format="mistral", shards=2, **settings
    )
    assert_same(
        compute_logits(load_reference_model(mistral_directory)),
        compute_hf_logits(write_small_checkpoint(tmp_path / "hf", family, **settings)),
    )


@pytest.mark.parametrize(
    ("family", "fp8", "format", "settings"),
    [
        ("qwen3", "block", "hf", UNALIGNED_SIZES),
        ("qwen3", "block", "hf", {}),
        ("qwen2", "tensor", "hf", UNALIGNED_SIZES),
        ("ministral3", "tensor", "hf", MINISTRAL3),
        ("ministral3", "tensor", "mistral", MINISTRAL3),
    ],
)
def test_fp8_matches_transformers_on_dequantized_weights(tmp_path, family, fp8, format, settings):
    model_directory = write_small_checkpoint(
        tmp_path / "fp8", family, fp8=fp8, format=format, shards=2, **settings
    )
    dequantized_directory = dequantize_checkpoint(
        write_small_checkpoint(tmp_path / "dequantized", family, fp8=fp8, **settings)
    )
    assert_same(
        compute_logits(load_reference_model(model_directory)), compute_hf_logits(dequantized_directory)
    )


def test_fp8_with_one_projection_left_in_16_bits(tmp_path):
    model_directory = write_small_checkpoint(tmp_path, "qwen3", fp8="block", **UNALIGNED_SIZES)
    name = "model.layers.0.self_attn.k_proj.weight"
    values = load_file(model_directory / "model.safetensors")[name].bfloat16() / 1024
    edit_tensors(model_directory / "model.safetensors", {name: values, f"{name}_scale_inv": None})
    assert_same(
        compute_logits(load_reference_model(model_directory)),
        compute_hf_logits(dequantize_checkpoint(model_directory)),
    )


@pytest.mark.parametrize("name", ["llama 3", "qwen2.5, upper windows", "ministral", "ministral 3"])
def test_checkpoint_saved_by_transformers(tmp_path, name):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    family, settings = MODELS[name]
    config = AutoConfig.from_pretrained(
        write_small_checkpoint(tmp_path / "model", family, **settings, initializer_range=0.1)
    )
    torch.manual_seed(0)
    auto_class = AutoModelForImageTextToText if settings.get("vision") else AutoModelForCausalLM
    auto_class.from_config(config).save_pretrained(tmp_path / "reference", max_shard_size="100KB")
    assert_same(
        compute_logits(load_reference_model(tmp_path / "reference")),
        compute_hf_logits(tmp_path / "reference"),
    )


@pytest.mark.parametrize(
    ("amplitude_settings", "expected_amplitude"),
    [
        ({"attn_factor": 0.5}, 0.5 * (1 + 0.1 * math.log(16))),
        ({"attn_factor": 0.5, "attention_factor": 1.1}, 1.1),
    ],
)
def test_yarn_attn_factor(tmp_path, amplitude_settings, expected_amplitude):
    """transformers ignores attn_factor, so it gets the final amplitude as attention_factor."""
    model_directory = write_small_checkpoint(
        tmp_path / "model", "qwen3", rope_scaling=YARN | amplitude_settings
    )
    reference_directory = write_small_checkpoint(
        tmp_path / "reference", "qwen3", rope_scaling=YARN | {"attention_factor": expected_amplitude}
    )
    assert_same(compute_logits(load_reference_model(model_directory)), compute_hf_logits(reference_directory))


def test_the_real_smollm2():
    model_directory = hub.fetch(SMOLLM2, "model.safetensors").parent
    model = load_reference_model(SMOLLM2)
    assert shares_lm_head(model)
    torch.testing.assert_close(
        compute_logits(model, IDS[:12]), compute_hf_logits(model_directory, IDS[:12]), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("is_equal", [True, False])
def test_stored_lm_head_is_tied_only_if_it_equals_the_embedding(tmp_path, is_equal):
    model_directory = write_small_checkpoint(tmp_path, "qwen3")
    edit_json(model_directory / "config.json", tie_word_embeddings=True)
    if is_equal:
        table = load_file(model_directory / "model.safetensors")["model.embed_tokens.weight"]
        edit_tensors(model_directory / "model.safetensors", {"lm_head.weight": table})
    model = load_reference_model(model_directory)
    assert shares_lm_head(model) == is_equal
    assert_same(compute_logits(model), compute_hf_logits(model_directory))
