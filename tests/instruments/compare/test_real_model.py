"""SmolLM2 behind HTTP with one injected fault, against transformers in fp32."""

import random
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM

import toolkit as tk
from tests.instruments.compare import servers
from tests.support import SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.instruments.diff.text import load_edge_case_texts

FIRST_MARKER = "{% for message in messages %}"


class Fault(NamedTuple):
    cause: str
    setting: dict = {}  # noqa: RUF012
    config: dict | None = None
    edit_tokenizer: object = None
    template_edit: tuple | None = None
    handler: object = None
    engine_settings: dict = {}  # noqa: RUF012
    levels: tuple = servers.LEVELS


FAULTS = {
    "rope base": Fault("rope", {"rope_theta": 10000}, config={"rope_theta": 10000}),
    "high rope base": Fault(
        "rope", {"rope_theta": 500000}, config={"rope_theta": 500000}, levels=servers.LEVELS[:2]
    ),
    "large epsilon": Fault("weights", {"rms_norm_eps": 0.01}, config={"rms_norm_eps": 0.01}),
    # Its effect is far below that of bf16 rounding, so only an fp32 server's logprobs show it.
    "small epsilon": Fault(
        "weights",
        {"rms_norm_eps": 1e-6},
        config={"rms_norm_eps": 1e-6},
        engine_settings={"dtype": "float32"},
        levels=servers.LEVELS[:2],
    ),
    "doubled BOS": Fault("chat_template", template_edit=(FIRST_MARKER, "{{ bos_token }}" + FIRST_MARKER)),
    "missing BOS": Fault("chat_template", template_edit=("<|im_start|>system", "system")),
    "changed template": Fault(
        "chat_template", template_edit=("<|im_start|>assistant\n", "<|im_start|>assistant:\n\n")
    ),
    "template of equal length": Fault(
        "chat_template", template_edit=("<|im_start|>assistant", "<|im_start|>user:")
    ),
    "pre-tokenizer": Fault("tokenizer", edit_tokenizer=servers.split_punctuation),
    "int8": Fault(
        "weights",
        {"quantization": "int8"},
        engine_settings={"quantization": "int8"},
        levels=servers.LEVELS[:2],
    ),
    "ignored temperature": Fault("sampler", {"temperature": 1}, handler=servers.ignore_temperature),
    "ignored nonzero temperature": Fault(
        "sampler", {"temperature": 1}, handler=servers.ignore_nonzero_temperature
    ),
    "dropped token": Fault("detokenizer", handler=servers.drop_token),
}


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


def compare_with_fault(fault, level, reference, directory, prompts=None):
    model = servers.copy_model(SMOLLM2, directory, fault.config, fault.edit_tokenizer)
    settings = dict(fault.engine_settings)
    if fault.template_edit:
        settings["tokenizer"] = servers.replace_in_template(
            load_real_tokenizer("smollm2"), *fault.template_edit
        )
    with (
        tk.Engine(model, kv_cache_tokens=2048, **settings) as engine,
        tk.serve(engine) as server,
        servers.add_proxy(server.url, fault.handler, level=level) as url,
    ):
        return tk.compare_engines(url, reference, prompts)


def test_wrong_rope_base_is_fitted(reference, tmp_path):
    report = compare_with_fault(
        FAULTS["rope base"], "everything", reference, tmp_path, ["Name three rivers."]
    )
    assert (report.cause, report.setting) == ("rope", {"rope_theta": 10000})
    assert "matches rope_theta=10000." in report.finding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "level"), [(name, level) for name in FAULTS for level in FAULTS[name].levels]
)
def test_injected_fault_is_named(name, level, reference, tmp_path):
    fault = FAULTS[name]
    report = compare_with_fault(fault, level, reference, tmp_path)
    print(report)
    assert [result.stage for result in report.differences] == [fault.cause]
    if level == "greedy text":  # which bounds a value, but does not determine it
        assert report.setting == pytest.approx(fault.setting, rel=0.5)
    else:
        assert report.setting == fault.setting


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_bf16_is_not_a_fault(seed, engine, reference):
    texts = [
        text for text in load_edge_case_texts() if text.isascii() and text.isprintable() and "<" not in text
    ]
    prompts = [f"Explain this: {text}" for text in random.Random(seed).sample(texts, 2)] if seed > 2 else None
    with tk.serve(engine) as server, servers.add_proxy(server.url, level=servers.LEVELS[seed % 3]) as url:
        report = tk.compare_engines(url, reference, prompts, seed=seed)
    print(report)
    assert report.cause is None
    assert [result.stage for result in report.stages if result.verdict == "not tested"] == ["parser"]
