"""The supported models through `Engine`, from a directory with the real tokenizer and no flags."""

import os
import subprocess
import sys

import pytest
import torch

import toolkit as tk
from tests.models.oracle import (
    IDS,
    MINISTRAL3,
    assert_same,
    compute_hf_logits,
    dequantize_checkpoint,
    edit_json,
)
from tests.support import ROOT, SMOLLM2
from toolkit.errors import RequestError
from toolkit.models.synthetic import random_checkpoint, write_checkpoint

MODELS = {
    "Ministral-8B": ("ministral", "mistral", {"sliding_window": 7}),
    "Mistral-Small-3.1": ("mistral", "hf", {"vision": True}),
    "Ministral-3": ("ministral3", "mistral", MINISTRAL3 | {"fp8": "tensor"}),
    "Qwen3-FP8": ("qwen3", "hf", {"fp8": "block", "intermediate_size": 256}),
    "Qwen2.5": ("qwen2", "hf", {}),
    "Llama-3": ("llama", "hf", {}),
}


def write_with_oracle(output_directory, name, **changes):
    """The model's directory, and transformers' logits for the same weights in Hugging Face's format."""
    family, format, settings = MODELS[name]
    hf_directory = dequantize_checkpoint(
        write_checkpoint(output_directory / "reference", family, **settings | changes | {"tokenizer": False})
    )
    return write_checkpoint(
        output_directory / "model", family, format=format, **settings | changes
    ), compute_hf_logits(hf_directory)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_computes_and_chats(tmp_path, name):
    model_directory, expected = write_with_oracle(tmp_path, name)
    with tk.Engine(model_directory, kv_cache_tokens=512) as engine:
        assert (torch.from_numpy(engine.logits(IDS)) - expected).abs().mean() < 0.03  # in bf16
        reply = engine.chat(
            "Good or bad?",
            choices=["positive 🦜", "negative"],
            seed=1,
            chat_template_kwargs={"enable_thinking": False} if "Qwen" in name else {},
        )
        assert reply.text in ("positive 🦜", "negative")
        assert reply.finish_reason == "stop"
        tokenizer = engine.tokenizer
    for backend in ("cpu", "torch"):
        options = {"dtype": "float32", "kv_cache_tokens": 512, "max_step_tokens": 48, "tokenizer": tokenizer}
        with tk.Engine(model_directory, backend=backend, **options) as engine:
            assert_same(engine.logits(IDS), expected)


def test_image_input_is_rejected(tmp_path):
    model_directory = write_checkpoint(tmp_path, "mistral", format="mistral", vision=True)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with (
        tk.Engine(model_directory, kv_cache_tokens=512) as engine,
        pytest.raises(RequestError, match="image"),
    ):
        engine.chat([{"role": "user", "content": [image]}])


def test_generation_config_sets_sampling_defaults(tmp_path):
    model_directory = write_checkpoint(tmp_path, "qwen3", tokenizer=False, vocab_size=49280)
    edit_json(model_directory / "generation_config.json", top_k=1, eos_token_id=[2, 777])
    with tk.Engine(model_directory, tokenizer=SMOLLM2, kv_cache_tokens=512) as engine:
        greedy = engine.generate("Hi", max_tokens=8, temperature=0).token_ids
        assert engine.generate("Hi", max_tokens=8, seed=1).token_ids == greedy
        assert engine.generate("Hi", max_tokens=8, seed=1, top_k=0).token_ids != greedy
        reply = engine.generate("Hi", max_tokens=8, logit_bias={777: 100})
        assert (reply.token_ids, reply.finish_reason) == ([777], "stop")


def test_a_checkpoint_without_files_runs():
    checkpoint = random_checkpoint("SmolLM2-135M", num_hidden_layers=1)
    with tk.Engine(checkpoint, tokenizer=SMOLLM2, kv_cache_tokens=512) as engine:
        assert len(engine.generate("Hi", max_tokens=3, ignore_eos=True).token_ids) == 3


TRITON_SCRIPT = """
import sys, torch
from pathlib import Path
import toolkit as tk
from tests.models.oracle import IDS
from tests.models.test_through_engine import write_with_oracle

for name in sys.argv[2:]:
    changes = {"tokenizer": False, "vocab_size": 49152}
    model_directory, expected = write_with_oracle(Path(sys.argv[1], name), name, **changes)
    options = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "kv_cache_tokens": 64, "max_running": 1}
    options["max_step_tokens"] = 32
    with tk.Engine(model_directory, backend="triton", dtype="float32", **options) as engine:
        print(float((torch.from_numpy(engine.logits(IDS[:24], start=22)) - expected[22:24]).abs().max()))
"""


@pytest.mark.slow
def test_models_on_interpreted_triton(tmp_path):
    names = ["Ministral-8B", "Ministral-3", "Qwen3-FP8", "Qwen2.5"]
    command = [sys.executable, "-c", TRITON_SCRIPT, tmp_path, *names]
    process = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    errors = dict(zip(names, map(float, process.stdout.split()), strict=True))
    assert max(errors.values()) < 1e-4, errors
