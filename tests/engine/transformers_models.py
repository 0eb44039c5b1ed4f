"""Small random models that transformers builds, and its own results for them."""

from functools import cache

import torch
import transformers

import toolkit as tk
from tests.engine.scripted import tiny_tokenizer

SMALL = {
    "vocab_size": 608,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "ffn_dim": 48,
    "word_embed_proj_dim": 32,
    "rotary_dim": 4,
    "sliding_window": 12,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
OVERRIDES = {
    "gemma2": {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama": {"head_dim": 16},
    "gemma3_text": {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "llama4_text": {"intermediate_size_mlp": 48, "num_local_experts": 2, "floor_scale": 16},
    "falcon": {"alibi": True},
}


@cache
def create_model(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = config_class()
    settings = {
        name: value
        for name, value in SMALL.items()
        if hasattr(defaults, name) and not isinstance(getattr(config_class, name, None), property)
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = config_class(**settings | OVERRIDES.get(model_type, {}))
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def load_saved_model(model, directory, **settings):
    model.save_pretrained(directory)
    return tk.Engine(directory, **{"tokenizer": tiny_tokenizer(), "kv_cache_tokens": 1024} | settings)


def run_reference(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids]), output_hidden_states=True, use_cache=False)


def compute_reference_logprobs(model, prompt_ids, output_ids):
    """A row over the vocabulary for each output token."""
    logits = run_reference(model, prompt_ids + output_ids[:-1]).logits[0, len(prompt_ids) - 1 :]
    return logits.float().log_softmax(1)


def assert_logprobs_match(model, reply, tolerance=1e-3):
    rows = compute_reference_logprobs(model, reply.prompt_ids, reply.token_ids)
    expected = rows[range(len(rows)), reply.token_ids]
    actual = torch.tensor([token.logprob for token in reply.tokens])
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    return (
        rows[:, : len(tiny_tokenizer())] if rows.shape[1] == SMALL["vocab_size"] else rows
    )  # no padding ids


def create_prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(1, 600, (length,), generator=generator).tolist() for length in lengths]
