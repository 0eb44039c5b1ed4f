"""The whole engine on the Triton backend, against the same engine on the reference. Nothing is downloaded."""

from importlib.resources import files

import pytest

import toolkit as tk
from tests.kernels.gpu.shared import INTERPRETED
from toolkit.models.synthetic import SMALL, random_checkpoint

pytestmark = pytest.mark.gpu

SCHEMA = {"type": "object", "properties": {"is_electric": {"type": "boolean"}}, "required": ["is_electric"]}
MAX_TOKENS = 2 if INTERPRETED else 80  # the interpreter takes a second to sample from 131,072 logits


def run_requests(backend, model, tokenizer):
    checkpoint = random_checkpoint(model, **SMALL | {"num_hidden_layers": 1 if INTERPRETED else 3})
    sizes = {"max_model_len": 512, "kv_cache_tokens": 1024, "max_step_tokens": 8}
    with tk.Engine(checkpoint, backend=backend, dtype="float32", tokenizer=tokenizer, **sizes) as engine:
        common_options = {"logprobs": 2, "seed": 1}
        free_text_options = {"max_tokens": MAX_TOKENS, **common_options}
        requests = [
            engine.prepare("one two " * 2 * MAX_TOKENS, temperature=0, **free_text_options),
            engine.prepare(
                "Hi", temperature=0.7, top_k=20, top_p=0.9, repetition_penalty=1.3, **free_text_options
            ),
            engine.prepare("Car:", json_schema=SCHEMA | {"additionalProperties": False}, **common_options),
        ]
        return engine.run(requests), engine.stats()


@pytest.mark.parametrize("model", ["Ministral-3-8B-FP8"] + ([] if INTERPRETED else ["Ministral-8B"]))
def test_replies_match_the_torch_backend(model):
    tokenizer = tk.load_tokenizer(str(files("mistral_common") / "data/tekken_240911.json"))
    (actual, stats), (expected, _) = (
        run_requests("triton", model, tokenizer),
        run_requests("torch", model, tokenizer),
    )
    assert stats.forced_tokens > 0 and actual[2].parsed["is_electric"] in (True, False)
    for reply, expected_reply in zip(actual, expected, strict=True):
        assert reply.token_ids == expected_reply.token_ids
        assert [t.logprob for t in reply.tokens] == pytest.approx(
            [t.logprob for t in expected_reply.tokens], abs=1e-3
        )
        assert [[a.id for a in t.top] for t in reply.tokens] == [
            [a.id for a in t.top] for t in expected_reply.tokens
        ]
