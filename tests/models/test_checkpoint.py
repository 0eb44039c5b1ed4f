"""Locating, validating and streaming a checkpoint's files."""

import subprocess
import sys

import pytest
import torch

from tests.models.oracle import (
    compute_logits,
    edit_json,
    edit_tensors,
    load_reference_model,
    write_small_checkpoint,
)
from tests.support import SMOLLM2
from toolkit import hub
from toolkit.errors import LoadError
from toolkit.models import load_model, open_checkpoint
from toolkit.models.synthetic import random_checkpoint, write_checkpoint
from toolkit_kernels.reference import TorchKernels

Q_PROJ_WEIGHT = "model.layers.1.self_attn.q_proj.weight"


def test_open_checkpoint_reads_the_config_of_a_hub_id():
    checkpoint = open_checkpoint(SMOLLM2)
    assert (checkpoint.format, checkpoint.eos_ids, checkpoint.sampling_defaults) == ("hf", (2,), {})
    assert checkpoint.config == random_checkpoint("SmolLM2-135M").config


@pytest.mark.parametrize(
    ("format", "stem"), [("auto", "consolidated"), ("mistral", "consolidated"), ("hf", "model")]
)
def test_only_the_selected_formats_weights_are_fetched_and_only_on_load(tmp_path, monkeypatch, format, stem):
    for written_format in ("hf", "mistral"):
        write_small_checkpoint(tmp_path, "ministral", format=written_format, shards=2)
    fetched, fetch = [], hub.fetch
    monkeypatch.setattr(hub, "fetch", lambda source, name: fetched.append(name) or fetch(source, name))
    checkpoint = open_checkpoint(tmp_path, format=format)
    assert all(name.endswith(".json") for name in fetched)
    fetched.clear()
    load_model(checkpoint, TorchKernels(torch.float32), 8)
    assert fetched == [f"{stem}-0000{i}-of-00002.safetensors" for i in (1, 2)]


def test_the_format_that_has_weights_is_chosen(tmp_path):
    for format, other in (("hf", "mistral"), ("mistral", "hf")):
        write_small_checkpoint(tmp_path / format, "mistral", format=other)
        next((tmp_path / format).glob("*.safetensors")).unlink()
        assert (
            open_checkpoint(write_small_checkpoint(tmp_path / format, "mistral", format=format)).format
            == format
        )


def test_shards_load_without_their_index(tmp_path):
    expected = compute_logits(load_reference_model(write_small_checkpoint(tmp_path, shards=3)))
    (tmp_path / "model.safetensors.index.json").unlink()
    assert torch.equal(compute_logits(load_reference_model(tmp_path)), expected)


def test_setting_overridden_by_a_later_null_is_rejected(tmp_path):
    path = write_small_checkpoint(tmp_path) / "config.json"
    edit_json(path, rope_scaling=None)
    path.write_text('{"rope_scaling": {"rope_type": "yarn", "factor": 4.0},' + path.read_text()[1:])
    with pytest.raises(LoadError, match="sets rope_scaling twice"):
        open_checkpoint(tmp_path)


def test_broken_symlink_is_not_skipped(tmp_path):
    (write_small_checkpoint(tmp_path) / "generation_config.json").symlink_to("../../blobs/missing")
    with pytest.raises(LoadError, match=r"generation_config\.json is a symbolic link to \.\./\.\./blobs"):
        open_checkpoint(tmp_path)


def test_generation_config_gives_eos_ids_and_defaults(tmp_path):
    path = write_small_checkpoint(tmp_path, eos_token_id=9) / "generation_config.json"
    edit_json(path, eos_token_id=[7, 8], do_sample=True, temperature=0.6, top_k=20, top_p=0.95, min_p=None)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.eos_ids == (7, 8, 9)
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    edit_json(path, do_sample=False, no_repeat_ngram_size=3)
    with pytest.warns(UserWarning, match="no_repeat_ngram_size"):
        assert open_checkpoint(tmp_path).sampling_defaults["temperature"] == 0


def test_configs_with_a_byte_order_mark_and_crlf(tmp_path):
    expected = open_checkpoint(write_small_checkpoint(tmp_path, shards=2)).config
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert open_checkpoint(tmp_path).config == expected


def truncate_file(path, size):
    path.write_bytes(path.read_bytes()[:size])


def make_tensor_editor(changes):
    return lambda model_directory: edit_tensors(model_directory / "model.safetensors", changes)


CORRUPTIONS = {
    "it has no config.json or params.json": lambda path: (path / "config.json").unlink(),
    "config.json is not valid JSON": lambda path: truncate_file(path / "config.json", 50),
    "config.json must hold a JSON object": lambda path: (path / "config.json").write_text("[]"),
    "has no weights: model.safetensors is missing": lambda path: (path / "model.safetensors").unlink(),
    "only pickled weights": lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"),
    "model.safetensors is truncated": lambda path: truncate_file(path / "model.safetensors", -1),
    "is not a safetensors file": lambda path: (path / "model.safetensors").write_text(
        "version https://git-lfs\n"
    ),
    "truncated or is not": lambda path: truncate_file(path / "model.safetensors", 0),
    "missing tensor layers.1.self_attn.q_proj.weight[.]": make_tensor_editor({Q_PROJ_WEIGHT: None}),
    "missing tensor lm_head.weight": make_tensor_editor({"lm_head.weight": None}),
    "missing tensor layers.1.self_attn.q_proj.weight_scale_inv": make_tensor_editor(
        {f"{Q_PROJ_WEIGHT}_scale_inv": None}
    ),
    r"has shape \(3, 4\), but the config implies \(128, 64\)": make_tensor_editor(
        {Q_PROJ_WEIGHT: torch.ones(3, 4)}
    ),
    "stored as I8": make_tensor_editor({Q_PROJ_WEIGHT: torch.ones(128, 64, dtype=torch.int8)}),
    r"scales .* of shape \(2, 2\)": make_tensor_editor({f"{Q_PROJ_WEIGHT}_scale_inv": torch.ones(2, 2)}),
    "unexpected tensor score.weight, not in its config": make_tensor_editor({"score.weight": torch.ones(2)}),
    "holds the tensor norm.weight twice": make_tensor_editor({"norm.weight": torch.ones(64)}),
    "unexpected tensor layers.1": lambda path: edit_json(path / "config.json", num_hidden_layers=1),
    "setting top_p is invalid": lambda path: edit_json(path / "generation_config.json", top_p=7),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_corrupt_checkpoint_raises_a_single_line_error(tmp_path, message):
    CORRUPTIONS[message](write_small_checkpoint(tmp_path, "qwen3", fp8="block"))
    with pytest.raises(LoadError, match=message) as caught:
        load_reference_model(tmp_path)
    assert "\n" not in str(caught.value)


def test_missing_shard_error_names_the_file(tmp_path):
    (write_small_checkpoint(tmp_path, shards=2) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(LoadError, match="missing the shard model-00002-of-00002"):
        open_checkpoint(tmp_path)


def test_missing_directory_or_format_raises(tmp_path):
    with pytest.raises(LoadError, match="nowhere"):
        open_checkpoint(tmp_path / "nowhere")
    with pytest.raises(LoadError, match="has no params"):
        open_checkpoint(write_small_checkpoint(tmp_path), format="mistral")
    with pytest.raises(LoadError, match="Unknown checkpoint format 'gguf'"):
        open_checkpoint(tmp_path, format="gguf")


def test_remote_code_is_not_executed(tmp_path):
    write_small_checkpoint(
        tmp_path, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    )
    (tmp_path / "custom.py").write_text("raise SystemExit('the code ran')")
    assert len(load_reference_model(tmp_path).architecture.layers) == 2


class ByteCountingKernels(TorchKernels):
    """Counts the bytes that it packs, without dequantizing FP8, as on the GPU backend."""

    packed_bytes = 0

    def get_packed_bytes(self, weight):
        return weight.values.nbytes + (0 if weight.scales is None else weight.scales.nbytes)

    def pack_weight(self, weight):
        self.packed_bytes += self.get_packed_bytes(weight)


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3-8B-FP8", "Ministral-3-8B-FP8"])
def test_weight_bytes_equals_the_packed_size(name):
    checkpoint = random_checkpoint(
        name, num_hidden_layers=2, hidden_size=192, intermediate_size=320, vocab_size=300
    )
    kernels = ByteCountingKernels(torch.bfloat16)
    load_model(checkpoint, kernels, 8)
    norm_bytes = 4 * (5 * 192 + 4 * 128 * checkpoint.config.qk_norm)
    assert checkpoint.weight_bytes(kernels) == kernels.packed_bytes + norm_bytes


def test_fp8_nearly_halves_qwen3():
    sizes = [
        random_checkpoint(name).weight_bytes(ByteCountingKernels(torch.bfloat16))
        for name in ("Qwen3-8B", "Qwen3-8B-FP8")
    ]
    assert [round(size / 1e9, 1) for size in sizes] == [16.4, 9.7]


@pytest.mark.parametrize(
    ("is_terminal", "progress", "is_shown"), [(True, True, True), (True, False, False), (False, True, False)]
)
def test_fast_load_shows_progress_only_on_a_terminal(
    tmp_path, capsys, monkeypatch, is_terminal, progress, is_shown
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    load_model(open_checkpoint(write_small_checkpoint(tmp_path)), TorchKernels(torch.float32), 8, progress)
    assert ("Loading weights" in capsys.readouterr().err) == is_shown


LOAD_SCRIPT = """
import sys, psutil, torch, transformers.modeling_rope_utils
from toolkit.models import load_model, open_checkpoint
from toolkit.models.synthetic import write_checkpoint
from toolkit_kernels.reference import TorchKernels

class CopyingKernels(TorchKernels):
    peak = 0
    def pack_weight(self, weight):
        packed = weight.values.clone()
        self.peak = max(self.peak, psutil.Process().memory_info().rss)
        return packed

checkpoint, kernels = open_checkpoint(sys.argv[1]), CopyingKernels(torch.bfloat16)
before = psutil.Process().memory_info().rss
load_model(checkpoint, kernels, 8)
print((kernels.peak - before) / checkpoint.weight_bytes(kernels))
slow_modules = ("transformers.models.", "transformers.modeling_utils", "sympy")
print([name for name in sys.modules if name.startswith(slow_modules)])
"""


def test_loading_has_low_peak_memory_and_imports_no_modeling_code(tmp_path):
    write_small_checkpoint(tmp_path, num_hidden_layers=24, hidden_size=512, intermediate_size=2048)
    process = subprocess.run(
        [sys.executable, "-c", LOAD_SCRIPT, tmp_path], capture_output=True, text=True, check=True
    )
    ratio, modules = process.stdout.splitlines()
    assert float(ratio) < 1.3
    assert modules == "[]"


def test_loading_starts_no_process(tmp_path):
    script = """
import sys, psutil, torch
from toolkit.models import load_model, open_checkpoint
from toolkit_kernels.reference import TorchKernels
load_model(open_checkpoint(sys.argv[1]), TorchKernels(torch.float32), 8)
assert not psutil.Process().children()
"""
    subprocess.run([sys.executable, "-c", script, write_small_checkpoint(tmp_path)], check=True)


def test_unsupported_format_falls_back_to_the_other(tmp_path):
    for format in ("hf", "mistral"):
        write_checkpoint(tmp_path, "mistral", format=format, tokenizer=False)
    edit_json(tmp_path / "params.json", novelty=3)
    assert open_checkpoint(tmp_path).format == "hf"
    with pytest.raises(LoadError, match="novelty=3"):
        open_checkpoint(tmp_path, format="mistral")
    edit_json(tmp_path / "config.json", hidden_act="gelu")
    with pytest.raises(LoadError, match="novelty=3"):
        open_checkpoint(tmp_path)
