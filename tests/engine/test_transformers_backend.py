"""The transformers backend, against the library's own forward pass."""

import copy
import json

import jsonschema
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import toolkit as tk
from tests.engine.conftest import wait_until_idle
from tests.engine.scripted import tiny_tokenizer
from tests.engine.transformers_models import (
    assert_logprobs_match,
    compute_reference_logprobs,
    create_model,
    create_prompts,
    load_saved_model,
)
from tests.server.support import serve_engine
from toolkit import hub
from toolkit.engine.transformers_runner import PagedModelRunner
from toolkit.errors import LoadError

GREEDY = {"temperature": 0, "logprobs": 0, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
# Whether each runs on the paged KV cache.
ARCHITECTURES = {"gpt_neox": True, "gemma2": True, "bloom": False, "mamba": False, "lfm2": False}
SLOW_ARCHITECTURES = {
    **dict.fromkeys(("gpt2", "opt", "phi", "phi3", "olmo2", "olmoe", "gpt_bigcode", "gpt_oss"), True),
    **dict.fromkeys(("falcon", "mpt", "rwkv", "openai-gpt", "falcon_h1", "llama4_text"), False),
}


@pytest.fixture(
    scope="module",
    params=[*ARCHITECTURES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_ARCHITECTURES)],
)
def model_and_engine(request, tmp_path_factory):
    model = create_model(request.param)
    # Natively supported architectures also run on this backend when it is requested.
    backend = "transformers" if request.param == "gpt_oss" else "auto"
    settings = {"backend": backend, "kv_cache_tokens": 160, "max_step_tokens": 24}
    with load_saved_model(model, tmp_path_factory.mktemp("model"), **settings) as engine:
        yield model, engine


def assert_server_writes_valid_json(engine):
    response_format = {"type": "json_schema", "json_schema": {"name": "record", "schema": SCHEMA}}
    body = {"prompt": "A record:", "max_tokens": 100, "seed": 0, "response_format": response_format}
    with serve_engine(engine, names="model") as api:
        response = api.post_ok("/v1/completions", **body)
    jsonschema.validate(json.loads(response["choices"][0]["text"]), SCHEMA)


def test_unsupported_architecture_selects_the_backend_and_its_cache(model_and_engine):
    model, engine = model_and_engine
    assert engine.backend == "transformers"
    is_paged = (ARCHITECTURES | SLOW_ARCHITECTURES)[model.config.model_type]
    assert isinstance(engine.core.model_runner, PagedModelRunner) == is_paged


def test_greedy_batch_matches_with_chunking_and_preemption(model_and_engine):
    model, engine = model_and_engine
    num_preemptions = engine.stats().preemptions
    for reply in engine.generate_batch(create_prompts(60, 29, 1, 25), max_tokens=12, **GREEDY):
        assert assert_logprobs_match(model, reply).argmax(1).tolist() == reply.token_ids
    assert engine.stats().preemptions > num_preemptions
    wait_until_idle(engine)


def test_sampled_sequences_of_one_prompt_match(model_and_engine):
    model, engine = model_and_engine
    replies = engine.generate(*create_prompts(37), n=3, seed=0, max_tokens=5, logprobs=0)
    assert len({tuple(reply.token_ids) for reply in replies}) == 3
    for reply in replies:
        assert_logprobs_match(model, reply)


@pytest.mark.parametrize(
    "constraint",
    [{"json_schema": SCHEMA}, {"choices": ["lives in a town", "works as a nurse", "works at home"]}],
)
def test_forced_tokens_and_choices_match(model_and_engine, constraint):
    model, engine = model_and_engine
    for reply in engine.generate_batch(create_prompts(35, 6), seed=0, logprobs=0, **constraint):
        assert reply.finish_reason == "stop" and any(token.forced for token in reply.tokens)
        assert_logprobs_match(model, reply)


def test_server_writes_valid_json(model_and_engine):
    assert_server_writes_valid_json(model_and_engine[1])


def test_drafts_and_cache_hits_match(tmp_path):
    model, prompt = create_model("gemma2"), [*range(1, 9)] * 9
    num_draft_tokens = []
    with load_saved_model(model, tmp_path) as engine:
        engine.register_forward_hook(
            lambda step, _: num_draft_tokens.append(len(step.sequences[0].spec_token_ids))
        )
        for _ in range(2):
            reply = engine.generate(prompt, max_tokens=30, **GREEDY)
            assert_logprobs_match(model, reply)
        assert engine.stats().cached_tokens == len(prompt) - 1 and sum(num_draft_tokens)


@pytest.mark.slow
def test_own_cache_survives_a_grammar_that_pauses_its_sequence():
    model = create_model("mamba")
    with tk.Engine(model, tokenizer=tiny_tokenizer()) as engine:
        reply = engine.generate("Hello", regex="[a-c]{6}", grammar_backend="xgrammar", seed=0, logprobs=0)
    assert reply.finish_reason == "stop"
    assert_logprobs_match(model, reply)


def test_real_gpt2_matches_and_writes_valid_json():
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    with tk.Engine("openai-community/gpt2", kv_cache_tokens=256) as engine:
        reply = engine.generate("The Eiffel Tower is in", max_tokens=6, **GREEDY)
        assert assert_logprobs_match(model, reply).argmax(1).tolist() == reply.token_ids
        assert engine.revision == hub.resolve_source("openai-community/gpt2").commit
        assert_server_writes_valid_json(engine)


def test_loaded_model_is_not_altered():
    model = copy.deepcopy(create_model("gpt2")).train()

    def describe_model():
        modules = [(type(m), m.training, sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()]
        return modules, model.config.to_dict(), model.config._attn_implementation

    description, weights = describe_model(), copy.deepcopy(model.state_dict())
    with tk.Engine(model, tokenizer=tiny_tokenizer()) as engine:
        reply = engine.generate("Hello", max_tokens=4, hidden_states=[-1], **GREEDY)
        assert describe_model() == description
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert all(weight.requires_grad for weight in model.parameters())
    assert_logprobs_match(model.eval(), reply)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_weights_that_the_first_forward_pass_rescales(is_loaded, tmp_path):
    model = create_model.__wrapped__("rwkv")  # the cached model may have had its first forward pass
    model.config.rescale_every = 1
    weights = copy.deepcopy(model.state_dict())
    engine = tk.Engine(model, tokenizer=tiny_tokenizer()) if is_loaded else load_saved_model(model, tmp_path)
    with engine:
        reply = engine.generate("Hello", max_tokens=3, **GREEDY)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert_logprobs_match(model, reply)


def test_forward_that_accelerate_has_wrapped_runs_on_the_copy():
    from accelerate.hooks import ModelHook, add_hook_to_module

    model = add_hook_to_module(copy.deepcopy(create_model("gpt2")).train(), ModelHook())
    with tk.Engine(model, tokenizer=tiny_tokenizer()) as engine:
        assert isinstance(engine.core.model_runner, PagedModelRunner)
        assert_logprobs_match(create_model("gpt2"), engine.generate("Hello", max_tokens=3, **GREEDY))


def test_trace_grammar_takes_a_loaded_model():
    model, tokenizer = create_model("gpt2"), tiny_tokenizer()
    trace = tk.trace_grammar(model, tokenizer=tokenizer, regex="[a-z]+", prompt="Hello", text="a")
    logprobs = compute_reference_logprobs(model, tokenizer.encode("Hello"), tokenizer.encode("a"))
    expected = logprobs[0, tokenizer.encode("a")].exp().item()
    assert trace.ok and trace.steps[0].probability == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("is_versioned", [True, False])
def test_updated_weights_of_a_loaded_model_invalidate_the_prefix_cache(is_versioned):
    model, (prompt,) = copy.deepcopy(create_model("gpt_neox")), create_prompts(70)
    weight = model.get_input_embeddings().weight
    with tk.Engine(model, tokenizer=tiny_tokenizer()) as engine:
        engine.generate(prompt, max_tokens=1)
        (weight.detach() if is_versioned else weight.data).neg_()
        assert_logprobs_match(model, engine.generate(prompt, max_tokens=2, **GREEDY))


def test_loaded_model_shares_a_prefix_within_a_batch_and_with_forks():
    model, (prompt,) = create_model("gpt_neox"), create_prompts(70)
    with tk.Engine(model, tokenizer=tiny_tokenizer()) as engine:
        engine.generate_batch([prompt, prompt], max_tokens=4, ignore_eos=True)
        assert (num_cached_tokens := engine.stats().cached_tokens) >= 64
        engine.score_candidates(prompt, ["one two three"])
        assert engine.stats().cached_tokens == num_cached_tokens + 70


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": None}, "needs tokenizer="),
        ({"backend": "cpu"}, "runs on the transformers backend"),
        ({"dtype": "bfloat16"}, "cannot apply to a model loaded in torch.float32"),
        ({"revision": "main"}, "already loaded"),
        ({"quantization": "int8"}, "does not support quantization='int8'"),
        ({"batch_invariant": True}, "does not support batch_invariant=True"),
        ({"kv_cache_dtype": "fp8"}, "does not support kv_cache_dtype='fp8'"),
        ({"max_model_len": 257}, "has 256 positions"),
    ],
)
def test_settings_that_cannot_apply_are_rejected(settings, message):
    with pytest.raises(LoadError, match=message):
        tk.Engine(create_model("gpt2"), **{"tokenizer": tiny_tokenizer()} | settings)


def test_models_that_cannot_generate_are_rejected():
    with pytest.raises(LoadError, match="not a GPT2Model"):
        tk.Engine(create_model("gpt2").transformer, tokenizer=tiny_tokenizer())
    with pytest.raises(LoadError, match="not causal"):
        tk.Engine(create_model("bert"), tokenizer=tiny_tokenizer())


@pytest.fixture
def model_directory(tmp_path):
    create_model("gpt2").save_pretrained(tmp_path)
    return tmp_path


def update_config(directory, **settings):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings), encoding="utf-8-sig")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "custom"}, "has no model_type 'custom', and a repository's own code is never run"),
        ({"model_type": "t5", "architectures": None}, "not a decoder-only language model"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "not a causal language model"),
        ({"n_layer": 3}, "missing tensor transformer.h.2"),
        ({"n_layer": 1}, "unexpected tensor transformer.h.1"),
        ({"n_inner": 7}, r"has shape \(128,\), but the config implies \(7,\)"),
        ({"n_head": 5}, "transformers cannot .* divisible"),
    ],
)
def test_wrong_config_is_rejected(model_directory, settings, message):
    update_config(model_directory, **settings)
    with pytest.raises(LoadError, match=message):
        tk.Engine(model_directory, tokenizer=tiny_tokenizer())


def test_repository_code_is_not_run(model_directory):
    (model_directory / "custom.py").write_text("raise AssertionError('repository code ran')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    update_config(model_directory, auto_map=auto_map, attn_implementation="not_registered")
    with tk.Engine(model_directory, tokenizer=tiny_tokenizer(), kv_cache_tokens=64) as engine:
        assert_logprobs_match(create_model("gpt2"), engine.generate("Hello", max_tokens=2, **GREEDY))


def test_only_complete_safetensors_are_loaded(model_directory):
    path = model_directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name: tensor * torch.nan for name, tensor in tensors.items()}, path)
    with pytest.raises(LoadError, match="not finite"):
        tk.Engine(model_directory, tokenizer=tiny_tokenizer())
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(LoadError, match="truncated"):
        tk.Engine(model_directory, tokenizer=tiny_tokenizer())
    path.unlink()
    torch.save(tensors, model_directory / "pytorch_model.bin")
    with pytest.raises(LoadError, match="only pickled weights"):
        tk.Engine(model_directory, tokenizer=tiny_tokenizer())


@pytest.mark.parametrize("model_type", ["gpt_neox", "bloom"])
def test_bfloat16_keeps_the_same_cache_and_stays_close(model_type, tmp_path):
    model = create_model(model_type)
    with load_saved_model(model, tmp_path, dtype="bfloat16") as engine:
        assert isinstance(engine.core.model_runner, PagedModelRunner) == ARCHITECTURES[model_type]
        for reply in engine.generate_batch(create_prompts(9, 20), max_tokens=3, **GREEDY):
            assert_logprobs_match(model, reply, tolerance=0.2)


def test_lora_adapter_is_merged(model_directory, tmp_path_factory):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    config = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
    model = peft.get_peft_model(base, config).eval()
    with load_saved_model(model, tmp_path_factory.mktemp("adapter")) as engine:
        assert_logprobs_match(model, engine.generate("Hello", max_tokens=3, **GREEDY))
    with pytest.raises(LoadError, match=r"pass model\.get_base_model\(\)"):
        tk.Engine(model, tokenizer=tiny_tokenizer())
    with tk.Engine(model.get_base_model(), tokenizer=tiny_tokenizer()) as engine:
        assert_logprobs_match(model, engine.generate("Hello", max_tokens=3, **GREEDY))


def test_setting_that_a_native_family_lacks_selects_the_backend(tmp_path):
    config = copy.deepcopy(create_model("llama").config)
    config.hidden_act = "relu2"
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with load_saved_model(model, tmp_path) as engine:
        assert engine.backend == "transformers"
        assert_logprobs_match(model, engine.generate("Hello", max_tokens=3, **GREEDY))


def test_explicit_native_backend_does_not_fall_back(model_directory):
    with pytest.raises(LoadError, match=r'not supported.*Try backend="transformers"'):
        tk.Engine(model_directory, tokenizer=tiny_tokenizer(), backend="cpu")
