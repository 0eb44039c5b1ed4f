"""Logits from the reference backend and from transformers, for the same checkpoint directory."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from toolkit.models import get_kv_cache_groups, load_model, open_checkpoint
from toolkit.models.synthetic import write_checkpoint
from toolkit_kernels.interface import BLOCK_SIZE, ForwardBatch
from toolkit_kernels.reference import TorchKernels

IDS = np.random.default_rng(0).integers(0, 300, 70).tolist()
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
# Scaling parameters that affect the logits within 70 tokens.
MINISTRAL3 = {
    "vision": True,
    "max_position_embeddings": 256,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}


def write_small_checkpoint(model_directory, family="llama", **settings):
    """Write a checkpoint with a small vocabulary and no tokenizer."""
    return write_checkpoint(model_directory, family, **{"tokenizer": False, "vocab_size": 300} | settings)


def load_reference_model(model_directory, **options):
    return load_model(
        open_checkpoint(model_directory, **options), TorchKernels(torch.float32), 128, progress=False
    )


def compute_logits(model, ids=IDS):
    num_blocks, positions = len(ids) // BLOCK_SIZE + 1, np.arange(len(ids), dtype=np.int32)
    num_groups = len(get_kv_cache_groups(model.config))
    caches = model.allocate_kv_caches([num_blocks] * num_groups)
    slot_mapping = np.tile(positions, (num_groups, 1))
    block_tables = np.tile(np.arange(num_blocks, dtype=np.int32), (num_groups, 1, 1))
    batch = ForwardBatch(
        np.int32(ids), positions, slot_mapping, np.int32([0, len(ids)]), block_tables, positions
    )
    return model.forward(model.kernels.prepare_batch(batch), caches)(len(ids))


def shares_lm_head(model):
    packed, architecture = model.weights.packed, model.architecture
    return packed[architecture.lm_head] is packed[architecture.embed_tokens]


def compute_hf_logits(model_directory, ids=IDS):
    """transformers' logits. It must report no unexpected or missing text tensor, which checks our keys."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    vision = "vision_config" in json.loads((model_directory / "config.json").read_text())
    auto_class = AutoModelForImageTextToText if vision else AutoModelForCausalLM
    model, loading_info = auto_class.from_pretrained(
        model_directory, dtype=torch.float32, output_loading_info=True
    )
    assert not loading_info["unexpected_keys"]
    assert not [key for key in loading_info["missing_keys"] if "vision" not in key and "projector" not in key]
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def assert_same(actual, expected):
    assert expected.std() > 0.5
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=1e-4, rtol=0)


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in (content | changes).items() if key not in drop}))


def edit_tensors(path, changes):
    """None removes a tensor."""
    tensors = {
        name: tensor.clone() for name, tensor in (load_file(path) | changes).items() if tensor is not None
    }
    save_file(tensors, path, {"format": "pt"})


def dequantize_checkpoint(model_directory):
    """Dequantize an FP8 checkpoint in place, since transformers' FP8 layers need a GPU."""
    tensors, changes = load_file(model_directory / "model.safetensors"), {}
    for name, tensor in tensors.items():
        if tensor.dtype == torch.float8_e4m3fn:
            scales = tensors[f"{name}_scale_inv"]
            if scales.ndim:
                scales = torch.kron(scales, torch.ones(128, 128))[..., : tensor.shape[-2], : tensor.shape[-1]]
            changes[name] = tensor.float() * scales
        elif "_scale" in name:
            changes[name] = None
    edit_tensors(model_directory / "model.safetensors", changes)
    edit_json(model_directory / "config.json", drop=["quantization_config"])
    return model_directory
