"""Real clients against `tokenglass serve MODEL`, with default settings.

Each heavy client gets its latest release in an environment of its own, and may connect only to loopback.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.server.agent_support import create_anthropic_client
from tests.server.support import start_server_process
from tests.support import ROOT, SMOLLM2
from toolkit import hub

pytestmark = pytest.mark.slow

CLIENT_DIRECTORY = Path(__file__).with_name("clients")
QUESTION = {"role": "user", "content": "What is the capital of France?"}
OFFLINE_VARIABLES = (
    "DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_DATASETS_OFFLINE", "OTEL_SDK_DISABLED",
    "OPENAI_AGENTS_DISABLE_TRACING", "LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS",
)  # fmt: skip


class City(BaseModel):
    name: Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def api():
    with start_server_process(SMOLLM2, "--port", 0) as api:
        yield api


@pytest.fixture
def install_client(api, tmp_path):
    """Installs requirements, and returns a function that runs the environment's Python."""
    uv = shutil.which("uv") or ROOT / ".uv/bin/uv"
    python, rejected_hosts = tmp_path / "venv/bin/python", tmp_path / "rejected_hosts.txt"
    rejected_hosts.touch()
    # Nothing is inherited, so that no key, proxy or tracing endpoint of the user's applies.
    environment = dict.fromkeys(OFFLINE_VARIABLES, "true") | {
        "PATH": os.defpath,
        "HOME": str(tmp_path),
        "PYTHONPATH": str(CLIENT_DIRECTORY),
        "REJECTED_HOSTS_PATH": str(rejected_hosts),
        "OPENAI_BASE_URL": f"{api.url}/v1",
        "OPENAI_API_KEY": "-",
        "ANTHROPIC_BASE_URL": api.url,
        "ANTHROPIC_API_KEY": "-",
    }

    def run_python(*arguments):
        subprocess.run([python, *arguments], env=environment, cwd=tmp_path, check=True, timeout=900)

    def install(*requirements):
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, "venv"], cwd=tmp_path, check=True)
        subprocess.run(
            [uv, "pip", "install", "--quiet", "--python", python, *requirements], cwd=tmp_path, check=True
        )
        return run_python

    yield install
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)
    assert rejected_hosts.read_text() == ""


def test_openai_responses(api):
    responses, fields = api.openai.responses, {"model": SMOLLM2, "temperature": 0, "max_output_tokens": 30}
    with responses.stream(input=[QUESTION], **fields) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        response = stream.get_final_response()
    assert "Paris" in text == response.output_text
    history = [QUESTION, *response.output, {"role": "user", "content": "Name it again."}]
    assert responses.parse(input=history, text_format=City, **fields).output_parsed == City(name="Paris")


def test_anthropic(api):
    messages, fields = create_anthropic_client(api).messages, {"model": SMOLLM2, "messages": [QUESTION]}
    schema = City.model_json_schema() | {"additionalProperties": False}
    fields |= {
        "tools": [{"name": "answer", "input_schema": schema}],
        "tool_choice": {"type": "tool", "name": "answer"},
    }
    with messages.stream(**fields, max_tokens=60) as stream:
        message = stream.get_final_message()
    assert message.stop_reason == "tool_use"
    assert City.model_validate(message.content[0].input)
    assert messages.count_tokens(**fields).input_tokens == message.usage.input_tokens
    result = {"type": "tool_result", "tool_use_id": message.content[0].id, "content": "Correct."}
    history = [
        QUESTION,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    assert messages.create(model=SMOLLM2, messages=history, max_tokens=4).content[0].type == "text"


@pytest.mark.parametrize(
    ("script", "requirement"),
    [
        ("run_pydantic_ai.py", "pydantic-ai-slim[openai,anthropic]"),
        ("run_agents.py", "openai-agents"),
        ("run_litellm.py", "litellm"),
        ("run_lm_eval.py", "lm-eval[api]"),
    ],
)
def test_client_script_passes_its_assertions(api, install_client, script, requirement):
    install_client(requirement)(CLIENT_DIRECTORY / script, api.url, SMOLLM2)


def test_guidellm(api, install_client, tmp_path):
    run_python = install_client("guidellm")
    hub.fetch(SMOLLM2, "tokenizer_config.json")
    tokenizer_directory = Path(hub.fetch(SMOLLM2, "tokenizer.json")).parent
    for route in ("/v1/chat/completions", "/v1/responses"):
        run_python(
            "-m", "guidellm", "run",
            "--backend", f"kind=openai_http,target={api.url},request_format={route}",
            "--profile", "kind=synchronous",
            "--constraint", "kind=max_requests,count=2",
            "--data", "kind=synthetic_text,prompt_tokens=16,output_tokens=4",
            "--tokenizer", f"kind=huggingface_auto,model={tokenizer_directory}",
            "--output", "kind=json,path=report.json",
        )  # fmt: skip
        requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
        assert requests["errored"] == []
        assert [request["output_metrics"]["text_tokens"] for request in requests["successful"]] == [4, 4]
