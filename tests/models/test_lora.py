"""LoRA adapters against the unmerged forward pass of the `peft` package."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import toolkit as tk
from tests.models.oracle import (
    IDS,
    assert_same,
    compute_logits,
    edit_json,
    edit_tensors,
    write_small_checkpoint,
)
from tests.models.paged_runner import PagedRunner
from toolkit import hub
from toolkit.batch.identity import JobIdentity
from toolkit.engine.config import EngineConfig
from toolkit.errors import LoadError
from toolkit.models import load_model
from toolkit.models.lora import LoraAdapter, open_adapter
from toolkit.models.synthetic import write_checkpoint
from toolkit_kernels.reference import TorchKernels

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ATTENTION = ["q_proj", "v_proj"]
ADAPTERS = {
    "all-linear": {"target_modules": "all-linear"},
    "patterns": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 3}},
    "rslora": {"use_rslora": True, "layers_to_transform": [1]},
    "dora": {"use_dora": True, "target_modules": ["embed_tokens", "down_proj", "k_proj"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "lm-head": {"target_modules": ["lm_head"]},
    "weight-tying": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "modules-to-save": {"modules_to_save": ["embed_tokens", "input_layernorm"]},
    "tied-modules-to-save": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "biases": {"bias": "all"},
    "lora-bias": {"lora_bias": True},
    "added-tokens": {"vocab_size": 310},
    "added-tokens-with-lora": {"vocab_size": 310, "target_modules": ["embed_tokens", "lm_head"]},
}


def load_hf_model(directory):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


def write_adapter(output_directory, base_directory, vocab_size=None, **settings):
    """Save an adapter with random trainable parameters, and return PEFT's logits."""
    torch.manual_seed(0)
    base = load_hf_model(base_directory)
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ATTENTION} | settings)
    model = peft.get_peft_model(base, config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(output_directory)
        return model(torch.tensor([IDS])).logits[0]


def compute_merged_logits(adapter_directory):
    checkpoint = open_adapter(adapter_directory)
    return compute_logits(load_model(checkpoint, TorchKernels(torch.float32), 128, progress=False))


def compute_merged_hf_logits(adapter_directory, base_directory):
    model = load_hf_model(base_directory)
    LoraAdapter(adapter_directory).merge_into_model(model)
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0]


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def base_directory(request, tmp_path_factory):
    return write_small_checkpoint(tmp_path_factory.mktemp("base"), "qwen2", tie_word_embeddings=request.param)


@pytest.fixture(scope="module")
def saved_adapter(tmp_path_factory):
    """The adapter's directory and its logits. Its base has a real tokenizer."""
    directory = tmp_path_factory.mktemp("lora")
    base_directory = write_checkpoint(directory / "base", "llama")
    return directory / "adapter", write_adapter(directory / "adapter", base_directory)


@pytest.fixture
def adapter_directory(saved_adapter, tmp_path):
    return shutil.copytree(saved_adapter[0], tmp_path / "adapter")


@pytest.mark.parametrize("name", ADAPTERS)
def test_merged_logits_equal_peft(tmp_path, base_directory, name):
    expected = write_adapter(tmp_path, base_directory, **ADAPTERS[name])
    assert_same(compute_merged_logits(tmp_path), expected)
    assert_same(compute_merged_hf_logits(tmp_path, base_directory), expected)


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "gemma3_text", "gemma4_text"]
)
def test_every_linear_layer_and_the_embedding_of_a_family_are_merged(tmp_path, family):
    base_directory = write_small_checkpoint(tmp_path / "base", family)
    modules = load_hf_model(base_directory).named_modules()
    names = [name for name, module in modules if isinstance(module, torch.nn.Linear | torch.nn.Embedding)]
    expected = write_adapter(tmp_path / "adapter", base_directory, target_modules="|".join(names))
    model = load_model(open_adapter(tmp_path / "adapter"), TorchKernels(torch.float32), 128, progress=False)
    torch.testing.assert_close(
        PagedRunner(model, [IDS], len(IDS)).run_steps([[len(IDS)]]), expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("use_dora", [False, True])
def test_conv1d_weights_are_merged_transposed(tmp_path, use_dora):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=300, initializer_range=0.2)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    expected = write_adapter(
        tmp_path / "adapter", tmp_path / "base", target_modules=["c_attn", "c_proj"], use_dora=use_dora
    )
    assert_same(compute_merged_hf_logits(tmp_path / "adapter", tmp_path / "base"), expected)


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_engine_loads_an_adapter_with_the_base_tokenizer(saved_adapter, backend):
    directory, expected = saved_adapter
    with tk.Engine(directory, backend=backend, dtype="float32", kv_cache_tokens=256) as engine:
        assert_same(engine.logits(IDS), expected)
        assert engine.name == str(directory)
        assert engine.chat("Good or bad?", choices=["good", "bad"]).text in ("good", "bad")


def test_the_adapters_tokenizer_files_override_the_base(adapter_directory):
    (adapter_directory / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    tokenizer = tk.load_tokenizer(adapter_directory)
    assert tokenizer.chat_template == "{{ messages[0].content }}!"
    assert tokenizer.encode("Hello world") == [9906, 1917]
    shutil.copy(tk.load_tokenizer("openai-community/gpt2").path, adapter_directory / "tokenizer.json")
    assert tk.load_tokenizer(adapter_directory).encode("Hello world") == [15496, 995]


def test_a_model_beside_the_adapter_is_its_base(tmp_path):
    expected = write_adapter(tmp_path, write_small_checkpoint(tmp_path))
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="./missing")
    assert_same(compute_merged_logits(tmp_path), expected)
    (tmp_path / "adapter_model.safetensors").unlink()
    assert not hub.is_adapter(tmp_path)


def test_job_fingerprint_covers_the_adapter_and_its_base(tmp_path):
    base, adapter = write_small_checkpoint(tmp_path / "base"), tmp_path / "adapter"
    write_adapter(adapter, base)

    def get_fingerprint():
        return JobIdentity(str(adapter), EngineConfig(), [], "").model_fingerprint

    fingerprints = [get_fingerprint()]
    edit_json(adapter / "adapter_config.json", lora_alpha=1)
    fingerprints.append(get_fingerprint())
    for path in (adapter / "adapter_model.safetensors", base / "model.safetensors"):
        name, tensor = load_file(path).popitem()
        edit_tensors(path, {name: tensor + 1})
        fingerprints.append(get_fingerprint())
    assert len(set(fingerprints)) == 4
    assert get_fingerprint() == fingerprints[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3', which is not implemented"),
        ({"task_type": "SEQ_CLS"}, "task_type='SEQ_CLS'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"r": 0}, "r in the adapter_config.json .* is invalid"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern in the adapter_config.json .* is invalid"),
        ({"r": 5}, r"lora_A of the adapter .* has shape \(4, "),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "has no base_model_name_or_path"),
        ({"base_model_name_or_path": "./missing"}, "Cannot find the base_model_name_or_path .*missing"),
    ],
)
def test_an_unsupported_or_invalid_setting_is_rejected(adapter_directory, settings, message):
    edit_json(adapter_directory / "adapter_config.json", **settings)
    with pytest.raises(LoadError, match=message):
        compute_merged_logits(adapter_directory)


def test_invalid_weight_files_are_rejected(adapter_directory):
    path = adapter_directory / "adapter_model.safetensors"
    edit_tensors(path, {"base_model.model.score.weight": torch.zeros(2, 2)})
    with pytest.raises(LoadError, match=r"modifies score\.weight, which its base model lacks"):
        compute_merged_logits(adapter_directory)
    edit_tensors(path, dict.fromkeys(load_file(path)))
    with pytest.raises(LoadError, match="has no tensor"):
        open_adapter(adapter_directory)
    path.write_bytes(b"truncated")
    with pytest.raises(LoadError, match="truncated"):
        open_adapter(adapter_directory)
    path.rename(path.with_suffix(".bin"))
    with pytest.raises(LoadError, match="only pickled weights"):
        tk.Engine(adapter_directory)


def test_an_unusable_base_is_rejected(adapter_directory, tmp_path):
    with pytest.raises(LoadError, match='checkpoint_format="hf"'):
        open_adapter(adapter_directory, format="mistral")
    config_path, fp8_base = adapter_directory / "adapter_config.json", tmp_path / "fp8"
    edit_json(config_path, base_model_name_or_path=str(write_small_checkpoint(fp8_base, fp8="tensor")))
    with pytest.raises(LoadError, match="stores quantized"):
        compute_merged_logits(adapter_directory)
    edit_json(config_path, base_model_name_or_path=str(adapter_directory))
    with pytest.raises(LoadError, match="is itself an adapter"):
        open_adapter(adapter_directory)
