"""The published configs and tensor layouts of the newer families."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.models.family_checkpoints import build_config, build_hf_model, compute_logits, randomize_weights
from tests.models.oracle import (
    IDS,
    assert_same,
    compute_hf_logits,
    dequantize_checkpoint,
    edit_json,
    edit_tensors,
    write_small_checkpoint,
)
from tests.models.paged_runner import PagedRunner
from tests.support import ROOT
from toolkit.errors import LoadError
from toolkit.models import UnsupportedModelError, load_model, open_checkpoint
from toolkit.models.config_parser import parse_config
from toolkit.models.presets import FP8_CONFIGS, MODEL_PRESETS
from toolkit.models.registry import FAMILIES, build_architecture
from toolkit.models.synthetic import random_checkpoint
from toolkit.models.weight_shapes import (
    count_active_parameters,
    estimate_step_weight_bytes,
    get_tensor_shapes,
)
from toolkit_kernels.cpu import NumbaKernels
from toolkit_kernels.reference import TorchKernels

SHARED_CONFIGS = ROOT.parent / "shared/models"
PRESET_CONFIG_FILES = {
    "Mixtral-8x7B": "mistralai--Mixtral-8x7B-v0.1",
    "Qwen3-30B-A3B": "Qwen--Qwen3-30B-A3B",
    "Qwen3-30B-A3B-FP8": "Qwen--Qwen3-30B-A3B-FP8",
    "Qwen3.5-27B": "Qwen--Qwen3.5-27B",
    "Qwen3.5-35B-A3B": "Qwen--Qwen3.5-35B-A3B",
    "Gemma-4-26B-A4B": "google--gemma-4-26B-A4B",
    "gpt-oss-20b": "openai--gpt-oss-20b",
}
requires_shared_configs = pytest.mark.skipif(not SHARED_CONFIGS.is_dir(), reason="needs ../shared/models")


def compute_native_logits(model_directory, backend_class=TorchKernels):
    model = load_model(open_checkpoint(model_directory), backend_class(torch.float32), 128, progress=False)
    return PagedRunner(model, [IDS], 64).run_steps([(60,), (10,)])


@requires_shared_configs
def test_every_published_config_is_accepted():
    paths = sorted(SHARED_CONFIGS.glob("*.json"))
    assert paths
    for path in paths:
        assert count_active_parameters(parse_config(json.loads(path.read_text()))) > 4e8


@requires_shared_configs
@pytest.mark.parametrize("name", PRESET_CONFIG_FILES)
def test_preset_equals_its_published_config(name):
    expected = parse_config(json.loads((SHARED_CONFIGS / f"{PRESET_CONFIG_FILES[name]}.json").read_text()))
    actual = parse_config(MODEL_PRESETS[name])
    assert get_tensor_shapes(actual, with_lm_head=True) == get_tensor_shapes(expected, with_lm_head=True)
    assert vars(actual) | {"family_settings": None} == vars(expected) | {"family_settings": None}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_family_defaults_equal_those_of_transformers(model_type):
    from transformers import AutoConfig

    saved = AutoConfig.for_model(model_type).to_dict()
    actual, expected = parse_config({"model_type": model_type}), parse_config(saved)
    assert build_architecture(actual).get_tensor_shapes() == build_architecture(expected).get_tensor_shapes()
    # transformers derives these from other keys, and saves the result.
    derived_keys = {"layer_types", "rope_parameters", "per_layer_config", "use_bidirectional_attention"}
    assert actual.family_settings.model_dump(exclude=derived_keys) == expected.family_settings.model_dump(
        exclude=derived_keys
    )


@pytest.mark.parametrize(
    ("name", "wrapper_type"),
    [
        ("qwen3_5_moe", "qwen3_5_moe"),
        *(pytest.param(name, name, marks=pytest.mark.slow) for name in ("qwen3_5", "gemma3", "gemma4")),
    ],
)
def test_multimodal_checkpoint_runs_its_text_model(tmp_path, name, wrapper_type):
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision_config = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "depth": 1,
        "num_hidden_layers": 1,
        "num_heads": 1,
    }
    vision_config |= {
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "out_hidden_size": 64,
    }
    config = AutoConfig.for_model(
        wrapper_type, text_config=build_config(name).to_dict(), vision_config=vision_config
    )
    hf_model = randomize_weights(AutoModelForImageTextToText.from_config(config))
    hf_model.save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", {"mtp.fc.weight": torch.ones(2, 2)})
    assert_same(compute_native_logits(tmp_path), compute_logits(hf_model, IDS))


def split_experts(model_directory):
    """Give each expert its own tensors, as in Qwen's FP8 checkpoints."""
    changes = {}
    for name, tensor in load_file(model_directory / "model.safetensors").items():
        prefix, _, suffix = name.partition(".experts.")
        if suffix:
            changes[name], scale_suffix = None, "_scale_inv" * suffix.endswith("_scale_inv")
            projections = ["gate_proj", "up_proj"] if suffix.startswith("gate_up") else ["down_proj"]
            for index, matrix in enumerate(tensor):
                for projection, rows in zip(projections, matrix.chunk(len(projections)), strict=True):
                    changes[f"{prefix}.experts.{index}.{projection}.weight{scale_suffix}"] = rows
    edit_tensors(model_directory / "model.safetensors", changes)


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "qwen3_5_moe_text", pytest.param("mixtral", marks=pytest.mark.slow)]
)
def test_block_fp8_experts_match_their_dequantized_values_in_both_layouts(tmp_path, family):
    sizes = {"hidden_size": 192, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    model_directory = write_small_checkpoint(tmp_path / "model", family, fp8="block", **sizes)
    expected = compute_hf_logits(
        dequantize_checkpoint(write_small_checkpoint(tmp_path / "reference", family, fp8="block", **sizes))
    )
    assert_same(compute_native_logits(model_directory), expected)
    split_experts(model_directory)
    assert_same(compute_native_logits(model_directory, NumbaKernels), expected)
    model = load_model(open_checkpoint(model_directory), TorchKernels(torch.float32), 32, progress=False)
    assert {experts.down.format for experts in model.weights.experts.values()} == {"fp8"}


def test_mxfp4_experts_match_transformers_dequantization(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model_directory, reference = (
        write_small_checkpoint(tmp_path / name, "gpt_oss") for name in ("model", "reference")
    )
    tensors, changes = load_file(reference / "model.safetensors"), {}
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
        changes |= {
            name: convert_moe_packed_tensors(blocks, scales),
            f"{name}_blocks": None,
            f"{name}_scales": None,
        }
    edit_tensors(reference / "model.safetensors", changes)
    edit_json(reference / "config.json", drop=["quantization_config"])
    expected = compute_hf_logits(reference)
    for backend_class in (TorchKernels, NumbaKernels):
        assert_same(compute_native_logits(model_directory, backend_class), expected)


@pytest.mark.parametrize("backend_class", [TorchKernels, NumbaKernels])
def test_gpt_oss_stays_4_bit_and_a_token_reads_only_its_experts(backend_class, monkeypatch):
    monkeypatch.setenv("TOKENGLASS_TILE", "portable")  # the int16 ISAs store the other matrices in 12 bits
    checkpoint, kernels = random_checkpoint("gpt-oss-20b"), backend_class(torch.bfloat16)
    assert checkpoint.weight_bytes(kernels) < 14.5e9  # 42 GB in bfloat16
    saved_bytes = 201_088 * 2880 if backend_class is NumbaKernels else 0  # its LM head's sketch is int8
    assert 3.5e9 < estimate_step_weight_bytes(checkpoint.config, kernels) + saved_bytes < 4e9


def test_unused_weights_of_layers_that_share_kv_are_skipped(tmp_path):
    hf_model = build_hf_model("gemma4")
    hf_model.save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", {"model.layers.3.self_attn.k_norm.weight": torch.ones(64)})
    assert_same(compute_native_logits(tmp_path), compute_logits(hf_model, IDS))


def test_static_input_scales_are_read_and_fused_by_their_maximum(tmp_path):
    class RecordingKernels(TorchKernels):
        def pack_weight(self, weight):
            input_scales.append(weight.input_scale)
            return super().pack_weight(weight)

    def load_input_scales():
        input_scales.clear()
        load_model(open_checkpoint(tmp_path), RecordingKernels(torch.float32), 32, progress=False)
        return input_scales[2:]

    input_scales, name = [], "model.layers.0.self_attn.k_proj.activation_scale"
    write_small_checkpoint(tmp_path, fp8="tensor", num_hidden_layers=1)
    edit_tensors(tmp_path / "model.safetensors", {name: torch.tensor(0.5)})
    assert load_input_scales() == pytest.approx([0.5, 0.05, 0.05, 0.05])
    edit_tensors(tmp_path / "model.safetensors", {name: torch.tensor(0.0)})
    with pytest.raises(LoadError, match=r"k_proj\.activation_scale must be one positive number"):
        load_input_scales()
    edit_json(
        tmp_path / "config.json", quantization_config=FP8_CONFIGS["tensor"] | {"activation_scheme": "dynamic"}
    )
    assert load_input_scales() == [None] * 4


@pytest.mark.parametrize(
    ("name", "changes", "error_class", "message"),
    [
        ("Qwen3-8B", {"model_type": "gpt2"}, UnsupportedModelError, "'gpt2' is not supported"),
        ("Qwen3-8B", {"quantization_config": {"quant_method": "mxfp4"}}, UnsupportedModelError, "mxfp4"),
        ("gpt-oss-20b", {"quantization_config": {"quant_method": "fp8"}}, UnsupportedModelError, "fp8"),
        ("gpt-oss-20b", {"intermediate_size": 100}, LoadError, "divisible by 32"),
        ("Mixtral-8x7B", {"num_experts_per_tok": 9}, LoadError, "9 experts per token of 8"),
        ("Qwen3.5-27B", {"layer_types": ["linear_attention"] * 64}, UnsupportedModelError, "layer_types"),
        ("Qwen3.5-27B", {"layer_types": ["full_attention"]}, LoadError, "1 entries for 64 layers"),
        ("Qwen3.5-27B", {"linear_num_value_heads": 7}, LoadError, "not divisible by linear_num_key_heads"),
        ("Qwen3.5-27B", {"attn_output_gate": False}, UnsupportedModelError, "attn_output_gate=False"),
        ("Gemma-3-1B", {"use_bidirectional_attention": True}, UnsupportedModelError, "bidirectional"),
        ("Gemma-3-1B", {"attn_logit_softcapping": 50}, UnsupportedModelError, "attn_logit_softcapping"),
        ("Gemma-3-1B", {"hidden_activation": "relu"}, UnsupportedModelError, "hidden_activation='relu'"),
        ("Gemma-4-E2B", {"num_kv_shared_layers": 35}, LoadError, "no earlier layer"),
        ("Gemma-4-E2B", {"enable_moe_block": True}, LoadError, "needs num_experts"),
        (
            "Gemma-4-E2B",
            {"per_layer_config": {"4": {"hidden_size": 8}}},
            UnsupportedModelError,
            "hidden_size",
        ),
    ],
)
def test_config_error_names_its_cause_before_any_weight_is_read(name, changes, error_class, message):
    with pytest.raises(LoadError, match=message) as error:
        parse_config(MODEL_PRESETS[name] | changes)
    assert error.type is error_class
