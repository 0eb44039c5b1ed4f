"""`make test-gpu` in its tiny form, and how it continues after failures. No GPU is needed."""

import json
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress

import jsonschema
import psutil
import pytest
import torch

pytest.importorskip("triton")

import toolkit as tk
from tests.support import ROOT
from toolkit.bench import workloads
from toolkit.bench.gpu import qualification
from toolkit.bench.gpu.processes import StageOutput, run_stage
from toolkit.bench.gpu.report import GpuReport
from toolkit.bench.gpu.scenarios import SCENARIOS
from toolkit.bench.gpu.scripted_answers import build_answer, encode_answer, script_logits
from toolkit.bench.gpu.step_timing import sum_exclusive_seconds, time_steps
from toolkit.bench.kernels import TINY, iter_cases
from toolkit.bench.models import create_engine

SAMPLE_TESTS = """
import os, pytest
pytestmark = pytest.mark.gpu
def test_fails(): assert 1 == 2
def test_crashes(): os._exit(1)
def test_passes(): assert os.environ["HF_HUB_OFFLINE"] == "1"
"""
SETTING = {"gpu": "NVIDIA H200", "bytes_per_second": 4e12, "flops_per_second": 8e14}


def run_make(arguments):
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


# One scenario of each kind, and a slowdown.
SAMPLE_KEYS = [
    "Qwen3-8B start-up",
    "Qwen3-8B decode, batch 8, 1k context",
    "Qwen3-8B prefill, 1 x 16,384",
    "Qwen3-8B extract, concurrency 16",
    "Qwen3-8B top-p",
    "Qwen3-8B batch invariance, prefill",
    "Qwen3-8B-FP8 KL",
]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "texts", [SAMPLE_KEYS, pytest.param([""], marks=pytest.mark.slow)], ids=["sample", "all"]
)
def test_tiny_run_measures_every_row_after_failing_and_crashing_tests(tmp_path, texts):
    scenarios = [scenario for scenario in SCENARIOS if any(text in scenario.key for text in texts)]
    report_path = tmp_path / "report.json"
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    (tmp_path / "test_import.py").write_text("import missing_module")
    process = run_make(
        f"--tiny --time-limit 1700 --tests {tmp_path} --output {report_path} --scenarios {shlex.join(texts)}"
    )
    report = json.loads(report_path.read_text())

    assert process.returncode != 0 and report["finding"] in process.stdout
    assert sorted(re.split("::|/", name)[-1] for name in report["errors"]) == [
        "test_crashes",
        "test_fails",
        "test_import.py",
    ]
    assert report["test_counts"] == {"failed": 3, "passed": 1}
    assert "no GPU" in report["setting"]["gpu"]
    assert [f"{row['model']} {row['scenario']}" for row in report["rows"]] == [s.key for s in scenarios]
    for row, scenario in zip(report["rows"], scenarios, strict=True):
        metrics = row["metrics"]
        assert row["value"] == metrics[scenario.metric] and row["status"] in ("met", "missed")
        if scenario.kind == "invariance":
            assert row["value"] == 0
        elif scenario.kind == "divergence":
            assert 0 < row["value"] < scenario.target
        elif scenario.kind != "startup":
            assert metrics["tokens/s"] > 0 and metrics["% by kernel"]
            assert metrics["% host"] + sum(metrics["% by kernel"].values()) == pytest.approx(100)
    assert [row["name"] for row in report["kernels"]] == [case.name for case in iter_cases(TINY)]
    # As the report prints it. The interpreter truncates to bf16, which costs attention about 1e-2.
    for row, case in zip(report["kernels"], iter_cases(TINY), strict=True):
        assert float(f"{row['error'] / case.tolerance_factor:.0e}") <= 1e-2, row

    reopened = tk.load_report(report_path)
    assert str(reopened) in process.stdout
    assert process.stdout.isascii(), "other text needs wcwidth, which a GPU host may lack"
    assert [text.get_text() for text in reopened.plot().axes[0].get_legend().get_texts()][-1] == "host"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_missing_gpu_is_reported_and_keeps_the_previous_report(tmp_path):
    report_path = tmp_path / "report.json"
    report_path.write_text("previous")
    process = run_make(f"--output {report_path}")
    assert process.returncode != 0 and "need an NVIDIA" in process.stdout
    assert report_path.read_text() == "previous"


def test_failed_scenario_restarts_the_worker_and_failed_start_skips_the_model(monkeypatch):
    scenarios = [s for s in SCENARIOS if s.name.startswith(("decode, batch 1", "prefill, 8"))]
    bf16_outputs = [
        StageOutput([{}, {"ms/step": 4.4, "% GPU busy": 90}], "illegal memory access"),
        StageOutput([{}, {"% of bf16 matmul rate": 74}], None),
    ]
    outputs = iter(
        [*bf16_outputs, StageOutput([], "out of memory"), StageOutput([{}, {"ms/step": 0.8}], None)]
    )
    requested_keys = []

    def run_fake_stage(module, arguments, deadline):
        if arguments[0] != "scenarios":
            return StageOutput([SETTING], None)
        requested_keys.append(arguments[1 : arguments.index("--roofline")])
        return next(outputs)

    monkeypatch.setattr(qualification, "run_stage", run_fake_stage)
    report = GpuReport()
    list(qualification.qualify_gpu(report, ["engine"], scenarios, "", 60))
    assert requested_keys[1] == ["Qwen3-8B prefill, 8 x 2,048"]
    assert [row["status"] for row in report.rows] == ["met", "error", "missed", "error", "error", "missed"]
    assert [report.rows[0]["target"], report.rows[-1]["target"]] == [4.5, 0.75]  # for 4/3 the bandwidth
    assert report.errors == {
        "Qwen3-8B decode, batch 1, 16k context": "illegal memory access",
        "Qwen3-8B-FP8 decode, batch 1": "out of memory",
        "profiler": "PyTorch's profiler recorded no kernel, so the time breakdown is missing.",
    }


def test_stage_timeout_keeps_finished_results_and_kills_child_processes(tmp_path):
    (tmp_path / "hanging_stage.py").write_text(
        "import subprocess, sys, time\n"
        "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'])\n"
        "with open(sys.argv[1], 'a') as file: file.write(f'{{\"pid\": {child.pid}}}\\n{{\"trunc')\n"
        "time.sleep(60)\n"
    )
    output = run_stage("hanging_stage", [], time.monotonic() + 3, PYTHONPATH=str(tmp_path))
    [result] = output.results
    assert output.error == "Timed out after 3 s."
    deadline = time.monotonic() + 20  # SIGKILL is asynchronous; left alone, the child would sleep for 60 s
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(result["pid"]).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert run_stage("hanging_stage", [], time.monotonic()).error.startswith("Not started")


def test_overlapping_kernel_time_is_counted_once_and_clipped_to_the_interval():
    events = [
        (0, 14, "nvjet_tst_64x8"),
        (12, 20, "paged_attention_kernel"),
        (13, 15, "hidden_kernel"),
        (30, 34, "void at::native::(anonymous namespace)::gather<float>(int)"),
        (38, 50, "paged_attention_kernel"),
    ]
    assert sum_exclusive_seconds(events, (10, 40)) == {
        "paged_attention_kernel": 8e-9,
        "cuBLAS": 4e-9,
        "gather": 4e-9,
    }


def test_scripted_random_weights_write_the_correct_answer():
    for number in range(2 * len(workloads.EXTRACT["paragraphs"])):
        jsonschema.validate(json.loads(build_answer(workloads.get_paragraph(number))), workloads.PERSON)
    task, replies = workloads.extract(0), []
    with create_engine("random:SmolLM2-135M", kv_cache_tokens=1024, progress=False) as engine:
        request = engine.prepare_chat(task.messages, json_schema=task.schema, **task.options)
        with script_logits(engine, {request: encode_answer(engine, request, build_answer(task.user))}):
            timing = time_steps(engine, lambda: replies.extend(engine.run([request])))
        assert timing.step_count == engine.stats().steps
    assert replies[0].parsed == {
        "name": "Elena Raman",
        "age": 28,
        "city": "Toronto",
        "company": "Bluepeak Software",
        "department": "finance",
        "years_experience": 13,
        "is_remote": True,
        "summary": "Elena Raman is 28 years old and lives in Toronto.",
    }
