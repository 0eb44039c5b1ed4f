"""Mistral's format against an independent implementation, with no conversion to Hugging Face's format."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.models.oracle import (
    IDS,
    assert_same,
    compute_logits,
    edit_json,
    edit_tensors,
    load_reference_model,
    write_small_checkpoint,
)
from toolkit.errors import LoadError
from toolkit.models import open_checkpoint


def compute_mistral_logits(model_directory):
    """Mistral's definition: adjacent elements of a head form a complex number, which RoPE rotates."""
    params = json.loads((model_directory / "params.json").read_text())
    stored = load_file(model_directory / "consolidated.safetensors")
    head_dim, positions = params["head_dim"], torch.arange(len(IDS))
    angles = positions[:, None] / params["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    distance = positions[:, None] - positions

    def linear(x, name):
        return (
            x
            @ stored[f"{name}.weight"].float().T
            * stored.get(f"{name}.qscale_weight", torch.ones(1)).flatten()
        )

    def norm(x, name):
        return F.rms_norm(x, [params["dim"]], stored[f"{name}.weight"].float(), params["norm_eps"])

    def project_heads(x, name):
        return linear(x, name).unflatten(1, (-1, head_dim)).transpose(0, 1).contiguous()

    def apply_rope(x):
        return torch.view_as_real(
            torch.view_as_complex(x.unflatten(2, (-1, 2))) * (1j * angles).exp()
        ).flatten(2)

    hidden_states = stored["tok_embeddings.weight"].float()[IDS]
    for i in range(params["n_layers"]):
        prefix = f"layers.{i}."
        window = params["sliding_window"][i % len(params["sliding_window"])] or len(IDS)
        q, k, v = (
            project_heads(norm(hidden_states, prefix + "attention_norm"), f"{prefix}attention.w{name}")
            for name in "qkv"
        )
        mask = (distance >= 0) & (distance < window)
        attention_output = F.scaled_dot_product_attention(
            apply_rope(q), apply_rope(k), v, mask, enable_gqa=True
        )
        hidden_states = hidden_states + linear(
            attention_output.transpose(0, 1).flatten(1), prefix + "attention.wo"
        )
        x, mlp = norm(hidden_states, prefix + "ffn_norm"), prefix + "feed_forward."
        hidden_states = hidden_states + linear(
            F.silu(linear(x, mlp + "w1")) * linear(x, mlp + "w3"), mlp + "w2"
        )
    return linear(norm(hidden_states, "norm"), "output")


@pytest.mark.parametrize("scales", [None, "tensor", "row"])
def test_interleaved_rope_and_a_repeating_window_pattern(tmp_path, scales):
    model_directory = write_small_checkpoint(
        tmp_path, "mistral", format="mistral", fp8=scales and "tensor", num_hidden_layers=3
    )
    edit_json(model_directory / "params.json", sliding_window=[None, 7], rope_theta=100.0)
    if scales == "row":
        rows = {"wq": 128, "wk": 64}
        changes = {
            f"layers.1.attention.{w}.qscale_weight": torch.linspace(1e-3, 4e-3, n) for w, n in rows.items()
        }
        edit_tensors(model_directory / "consolidated.safetensors", changes)
    assert_same(
        compute_logits(load_reference_model(model_directory)), compute_mistral_logits(model_directory)
    )


def test_empty_settings_of_other_architectures_are_ignored(tmp_path):
    model_directory = write_small_checkpoint(tmp_path, "ministral3", format="mistral")
    before = open_checkpoint(model_directory).config
    edit_json(model_directory / "params.json", moe=None, q_lora_rank=None, use_biases=False, causal=True)
    assert open_checkpoint(model_directory).config == before


@pytest.mark.parametrize(
    ("overrides", "windows"),
    [({"sliding_window": "4096"}, (4096, 4096)), ({"_sliding_window": [None, 9]}, (0, 9))],
)
def test_alternative_sliding_window_keys_and_types(tmp_path, overrides, windows):
    edit_json(write_small_checkpoint(tmp_path, "mistral", format="mistral") / "params.json", **overrides)
    assert open_checkpoint(tmp_path).config.windows == windows


def test_missing_context_length_falls_back_to_config_json(tmp_path):
    model_directory = write_small_checkpoint(tmp_path, "mistral", format="mistral")
    edit_json(model_directory / "params.json", drop=["max_position_embeddings"])
    assert open_checkpoint(model_directory).config.max_positions == 32768
    edit_json(model_directory / "config.json", max_position_embeddings=131072)
    assert open_checkpoint(model_directory).config.max_positions == 131072
    edit_json(model_directory / "params.json", max_seq_len=4096)
    assert open_checkpoint(model_directory).config.max_positions == 4096


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"moe": {"num_experts": 8}}, "moe="),
        ({"kv_lora_rank": 512}, "kv_lora_rank=512"),
        ({"use_biases": True}, "use_biases=True"),
        ({"model_type": "mamba"}, "model_type='mamba'"),
        ({"activation": "gelu"}, "'gelu'"),
        ({"causal": False}, "causal=False"),
        ({"quantization": {"qformat_weight": "int4"}}, "quantization.qformat_weight='int4'"),
        ({"yarn": {"factor": 2, "original_max_position_embeddings": 8, "gamma": 1}}, "yarn.gamma=1"),
        ({"rope_theta": None}, "is missing rope_theta"),
        ({"dim": None}, "is missing dim"),
    ],
)
def test_unsupported_setting_error_names_the_setting(tmp_path, changes, message):
    edit_json(write_small_checkpoint(tmp_path, "mistral", format="mistral") / "params.json", **changes)
    with pytest.raises(LoadError, match=message):
        open_checkpoint(tmp_path)
