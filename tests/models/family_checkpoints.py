"""Small random models of the newer families, built and saved by transformers itself."""

import torch

VOCAB_SIZE = 640  # covers the tests' tiny tokenizer
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
COMMON = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "eos_token_id": None,
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"sliding_window": 19, "layer_types": [SLIDING, FULL], "final_logit_softcapping": 5.0}
LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0}

# By test id: the model_type, and its settings.
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 48}),
    "gemma3": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 20, "rope_scaling": LINEAR_ROPE}),
    "gemma4": (
        "gemma4_text",
        GEMMA
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "global_head_dim": 64}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 16},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA
        | {"global_head_dim": 64, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA | {"global_head_dim": 64}),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 19, "swiglu_limit": 1.5},
    ),
}


def build_config(name, vocab_size=VOCAB_SIZE, **changes):
    from transformers import AutoConfig

    model_type, settings = MODELS[name]
    sizes = {"vocab_size": vocab_size, "pad_token_id": 0}
    if settings.get("hidden_size_per_layer_input"):
        sizes["vocab_size_per_layer_input"] = vocab_size
    return AutoConfig.for_model(model_type, **COMMON | sizes | settings | changes)


def build_hf_model(name, vocab_size=VOCAB_SIZE, **changes):
    from transformers import AutoModelForCausalLM

    config = build_config(name, vocab_size, **changes)
    return randomize_weights(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def randomize_weights(model):
    """transformers initializes norms, biases and scalars to constants, which would hide a missing one."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point() or not tensor.ndim:
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):
            tensor.copy_(noise - 3)  # a slow decay, so that the state depends on distant tokens
        elif tensor.ndim == 1 or name.endswith("bias"):
            tensor.copy_(0.2 * noise + (tensor.mean() > 0.5))
        else:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5)
    return model.eval()


@torch.no_grad()
def compute_logits(hf_model, token_ids, start=0):
    return hf_model(torch.tensor([token_ids]), use_cache=False, logits_to_keep=len(token_ids) - start).logits[
        0
    ]
