"""SmolLM2 with each dtype and ISA, against transformers in fp32."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import SMOLLM2
from toolkit.models import load_model, open_checkpoint
from toolkit_kernels.cpu import NumbaKernels
from toolkit_kernels.interface import BLOCK_SIZE, BatchLimits, ForwardBatch

CHAT = [
    {"role": "user", "content": "Why is the sky blue? Then describe a car from 1994 as JSON."},
    {
        "role": "assistant",
        "content": "Air scatters short wavelengths far more than long ones, so blue light reaches us from "
        'every direction.\n\n{"brand": "Toyota", "model": "Supra", "year": 1994, "car_type": "Coupe"}',
    },
]


@pytest.fixture(scope="module")
def oracle():
    ids = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(CHAT, return_dict=False)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)(
            torch.tensor([ids])
        ).logits
    return np.array(ids, np.int32), logits[0].double().log_softmax(-1)


def compute_logprobs(kernels, ids):
    num_tokens, block_table = len(ids), np.arange(len(ids) // BLOCK_SIZE + 1, dtype=np.int32)
    model = load_model(open_checkpoint(SMOLLM2), kernels, num_tokens, progress=False)
    caches = model.allocate_kv_caches([len(block_table)])
    replay = kernels.capture_forward(
        lambda device_batch: model.forward(device_batch, caches),
        BatchLimits(num_tokens, 1, num_tokens, len(block_table)),
    )
    positions = np.arange(num_tokens, dtype=np.int32)
    batch = ForwardBatch(
        ids,
        positions,
        positions[None],
        np.array([0, num_tokens], np.int32),
        block_table[None, None],
        positions,
    )
    return replay(batch).double().log_softmax(-1)


def test_fp32_logprobs_agree(oracle):
    ids, expected = oracle
    assert (compute_logprobs(NumbaKernels(torch.float32), ids) - expected).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("dtype", "options", "limit"),
    [
        (torch.bfloat16, {}, 0.002),
        (torch.bfloat16, {"tile": "portable"}, 0.0001),
        (torch.bfloat16, {"tile": "avx2int16"}, 0.0001),
        (torch.bfloat16, {"tile": "emulated"}, 0.002),
        (torch.float16, {}, 0.002),
        (torch.bfloat16, {"quantization": "int8"}, 0.01),
    ],
    ids=str,
)
def test_mean_kl(oracle, dtype, options, limit):
    ids, expected = oracle
    kl = (expected.exp() * (expected - compute_logprobs(NumbaKernels(dtype, **options), ids))).sum(-1).mean()
    print(f"mean KL over {len(ids)} tokens: {kl:.2g}")
    assert kl < limit
