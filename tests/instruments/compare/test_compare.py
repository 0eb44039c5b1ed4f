"""compare_engines on a small random model."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config

import toolkit as tk
from tests.engine.scripted import create_scripted_engine
from tests.instruments.compare import servers
from tests.instruments.probe.proxy import ProxyResponse, build_error, proxy
from tests.tokens.real import load_real_tokenizer
from toolkit.commands import main
from toolkit.errors import LoadError, RequestError

PROMPTS = ["The harbour was built in 1874 from granite that came by barge, and two keepers lived there."]


@pytest.fixture(scope="module")
def url(tiny_engine):
    with tk.serve(tiny_engine) as server:
        yield server.url


@pytest.fixture
def compare_through(url, tiny_model):
    def compare(handler=None, level="everything", prompts=PROMPTS):
        with servers.add_proxy(url, handler, level=level) as proxy_url:
            return tk.compare_engines(proxy_url, tiny_model, prompts)

    return compare


def get_verdicts(report):
    return {result.stage: result.verdict for result in report.stages}


def load_modified(model_directory, **config):
    return AutoModelForCausalLM.from_pretrained(model_directory, **config)


@pytest.mark.parametrize("level", servers.LEVELS)
def test_correct_server_has_no_cause(compare_through, level):
    report = compare_through(level=level)
    assert report.ok, str(report)
    assert report.finding == "No difference in 6 stages; not tested: parser."


@pytest.mark.parametrize(
    ("config", "cause", "setting"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 25000.0}}, "rope", {"rope_theta": 25000}),
        (
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}},
            "rope",
            {"rope_linear_factor": 4},
        ),
        ({"rms_norm_eps": 1e-5}, "weights", {"rms_norm_eps": 1e-5}),
        ({"hidden_act": "relu"}, "weights", {}),
    ],
)
def test_setting_is_fitted(model_directory, tiny_model, config, cause, setting):
    ids = torch.arange(20)[None]
    logits = tiny_model(ids).logits
    report = tk.compare_engines(load_modified(model_directory, **config), tiny_model, PROMPTS)
    assert (report.cause, report.setting) == (cause, setting), str(report)
    assert torch.equal(tiny_model(ids).logits, logits), "the reference must be restored"


def test_interleaved_rope_is_named(tiny_model):
    candidate = copy.deepcopy(tiny_model).requires_grad_(False)
    order = [16 * head + index for head in range(4) for index in (*range(0, 16, 2), *range(1, 16, 2))]
    for layer in candidate.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.weight.copy_(projection.weight[order])
    assert tk.compare_engines(candidate, tiny_model, PROMPTS).setting == {"rope_layout": "interleaved"}


def test_engine_as_reference_and_bf16_on_either_side(model_directory, tiny_engine, tiny_model):
    bf16_model = load_modified(model_directory, dtype=torch.bfloat16)
    assert tk.compare_engines(bf16_model, tiny_engine, PROMPTS).ok
    assert tk.compare_engines(tiny_engine, bf16_model, PROMPTS).ok
    modified = load_modified(model_directory, rms_norm_eps=1e-2)
    assert tk.compare_engines(modified, tiny_engine, PROMPTS).setting == {"rms_norm_eps": 1e-2}


def test_model_without_rope_or_chat_template(tiny_engine):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=600, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=1)
    reference = AutoModelForCausalLM.from_config(config)  # in training mode, with dropout
    candidate = copy.deepcopy(reference)
    for module in candidate.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-3
    report = tk.compare_engines(
        candidate, reference, [{"prompt": PROMPTS[0]}], tokenizer=tiny_engine.tokenizer
    )
    assert report.setting == {"layer_norm_epsilon": 1e-3}
    assert reference.training


@pytest.mark.parametrize("level", ["everything", pytest.param("top logprobs", marks=pytest.mark.slow)])
def test_server_as_reference(url, tiny_engine, level):
    with servers.add_proxy(url, level=level) as reference_url:
        report = tk.compare_engines(url, reference_url, [{"prompt": "Hi"}], tokenizer=tiny_engine.tokenizer)
    assert get_verdicts(report)["weights"] == "same"
    assert report.ok
    assert "noise floor is assumed" in str(report)


def test_reference_needs_logprobs(url, tiny_engine):
    with (
        servers.add_proxy(url, level="greedy text") as reference_url,
        pytest.raises(RequestError, match="Pass it as the candidate"),
    ):
        tk.compare_engines(tiny_engine, reference_url, PROMPTS)


@pytest.mark.parametrize("level", [pytest.param("everything", marks=pytest.mark.slow), "greedy text"])
@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        (servers.ignore_temperature, "sampler"),
        (servers.ignore_nonzero_temperature, "sampler"),
        (servers.drop_token, "detokenizer"),
        (servers.change_message, "chat_template"),
    ],
)
def test_fault_in_a_proxy(compare_through, handler, cause, level):
    report = compare_through(handler, level=level)
    assert [result.stage for result in report.differences] == [cause], str(report)


@pytest.mark.parametrize("level", servers.LEVELS[:2])
def test_bos_added_by_the_tokenizer(compare_through, tiny_engine, level):
    report = compare_through(servers.prepend_bos(tiny_engine.tokenizer), level=level)
    assert [result.stage for result in report.differences] == ["tokenizer"], str(report)
    assert "BOS" in report.finding


def test_pre_tokenizer_is_fitted(model_directory, tiny_model, tmp_path):
    def split_digits(tokenizer_json):
        stages = [{"type": "Digits", "individual_digits": True}, tokenizer_json["pre_tokenizer"]]
        tokenizer_json["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": stages}

    candidate = servers.copy_model(model_directory, tmp_path, edit_tokenizer=split_digits)
    report = tk.compare_engines(candidate, tiny_model, PROMPTS)
    assert [result.stage for result in report.differences] == ["tokenizer"]
    assert report.setting == {"pre_tokenizer": "smollm"}


def test_other_vocabulary_ends_the_comparison(url, tiny_model):
    report = tk.compare_engines(url, tiny_model, [{"prompt": "Hi"}], tokenizer=load_real_tokenizer("gpt2"))
    assert "the vocabularies differ" in report.finding
    assert list(get_verdicts(report).values()).count("not tested") == 6


def test_chat_only_server(compare_through):
    report = compare_through(servers.limit_features("greedy text", is_chat_only=True))
    assert report.finding == "No difference in 6 stages; not tested: parser."


@pytest.mark.slow
def test_parser_faults():
    def leak_reasoning(body, forward):
        response = forward(body)
        for message in response.messages:
            message["content"] = message.pop("reasoning", "") + (message.get("content") or "")
            message.pop("reasoning_content", None)
        return response

    def lose_calls(body, forward):
        response = forward(body)
        for message in response.messages:
            message.pop("tool_calls", None)
        return response

    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    for script, handler in [("<think>\nHm.\n</think>\n\nYes.", leak_reasoning), (call, lose_calls)]:
        engine = create_scripted_engine(load_real_tokenizer("qwen3"), script)
        with engine, tk.serve(engine) as server, proxy(server.url, handler) as faulty_url:
            assert get_verdicts(tk.compare_engines(server.url, engine))["parser"] == "same"
            assert get_verdicts(tk.compare_engines(faulty_url, engine))["parser"] == "differs"


def test_command_and_saved_report(url, model_directory, tmp_path, capsys):
    prompt_path, report_path = tmp_path / "prompts.json", tmp_path / "report.json"
    prompt_path.write_text(
        json.dumps([[{"role": "user", "content": "<b>"}]], indent=1), "utf-8-sig", newline="\r\n"
    )
    with proxy(url, servers.change_message) as faulty_url:
        arguments = [
            faulty_url,
            str(model_directory),
            "--prompts",
            str(prompt_path),
            "--save",
            str(report_path),
        ]
        assert main(["compare", *arguments]) == 1
    loaded = tk.load_report(report_path)
    assert (loaded.cause, loaded.ok) == ("chat_template", False)
    assert capsys.readouterr().out == f"{loaded}\n"
    assert json.loads(report_path.read_text())["version"] == 1
    assert list(loaded.to_frame()) == ["sequence", "position", "token", "gap", "noise", "fitted_gap"]
    assert "data:image/png" in loaded.to_html()
    code = "import sys, toolkit; toolkit.load_report(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, report_path], check=True)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (build_error(500, "secret-key-123456 is out of memory"), r"HTTP 500: \$API_KEY is out of memory"),
        (build_error(401), "check the API key"),
        (ProxyResponse(200, [{"choices": [{"token_ids": [-1]}]}]), "not an OpenAI response"),
        (ProxyResponse(None, []), "No response from"),
    ],
)
def test_server_failure_names_its_cause(url, tiny_model, response, message):
    with proxy(url, lambda *_: response) as faulty_url, pytest.raises(RequestError, match=message):
        tk.compare_engines(faulty_url, tiny_model, PROMPTS, api_key="secret-key-123456")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "Hi"}, "not one str"),
        ({"prompts": []}, "prompts is empty"),
        ({"prompts": ["Hi"] * 65}, "limit of 64"),
        ({"prompts": ["Hi", {"prompt": "Hi", "temperature": 1}]}, r"prompts\[1\]: It must be"),
        ({"prompts": [{"prompt": ""}]}, "has 0 tokens"),
        ({"api_key": "key"}, "one value for each side that is a URL"),
        ({"model": "name"}, "one value for each side that is a URL"),
        ({"seed": -1}, "seed must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"candidate": 3}, "not a int"),
    ],
)
def test_invalid_argument(tiny_engine, arguments, message):
    with pytest.raises(RequestError, match=message):
        tk.compare_engines(**{"candidate": tiny_engine, "reference": tiny_engine} | arguments)


def test_two_urls_need_a_tokenizer_and_two_keys(url):
    with pytest.raises(RequestError, match="pass the model's as `tokenizer`"):
        tk.compare_engines(url, url)
    with pytest.raises(RequestError, match="of which there are 2"):
        tk.compare_engines(url, url, api_key="key")


def test_incomplete_checkpoint_is_rejected(model_directory, tiny_engine, tmp_path):
    servers.copy_model(model_directory, tmp_path, {"num_hidden_layers": 3})
    with pytest.raises(LoadError, match="missing tensor"):
        tk.compare_engines(tiny_engine, tmp_path)
