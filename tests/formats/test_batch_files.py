"""Batch output that a release wrote still resumes."""

import json
import re

import pytest

import toolkit as tk
from tests.batch.support import write_requests
from tests.support import SMOLLM2, STORED_V1, read_jsonl
from toolkit.batch.identity import MODEL_SETTINGS, V1_SETTINGS
from toolkit.errors import RequestError

REQUESTS = STORED_V1 / "batch-requests.jsonl"
SETTINGS = {
    "checkpoint_format": "hf",
    "tokenizer_mode": "mistral",
    "tokenizer": "other/tokenizer",
    "quantization": "int8",
    "dtype": "float32",
}


def count_resumed_rows(model, output_directory, fingerprint, **settings):
    """Run a job on a complete output with this fingerprint, which needs no engine."""
    output = output_directory / "output.jsonl"
    rows = [{"id": f"batch_req_v1_{fingerprint}_{line}", "line": line, "error": None} for line in (1, 2, 3)]
    output.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tk.run_batch(model, REQUESTS, output, progress=False, **settings).resumed


def test_truncated_output_resumes(tmp_path):
    truncated = (STORED_V1 / "batch-results-cut.jsonl").read_bytes()
    output = tmp_path / "output.jsonl"
    output.write_bytes(truncated)
    summary = tk.run_batch(SMOLLM2, REQUESTS, output, progress=False, kv_cache_tokens=256)
    assert (summary.rows, summary.resumed, summary.errors) == (3, 2, 1)
    assert output.read_bytes().startswith(truncated[: truncated.rindex(b"\n") + 1])

    rows, expected = read_jsonl(output), read_jsonl(STORED_V1 / "batch-results.jsonl")
    for response in (rows[-1]["response"], expected[-1]["response"]):  # these differ in every run
        del response["request_id"], response["body"]["id"], response["body"]["created"]
    assert re.fullmatch(r"batch_req_v2_[0-9a-f]{12}_[0-9a-f]{12}_[0-9a-f]{16}_3", rows[-1].pop("id"))
    assert re.fullmatch(r"[0-9a-f]{40}", rows[-1].pop("revision"))
    del expected[-1]["id"]
    assert rows == expected
    assert tk.run_batch(SMOLLM2, REQUESTS, output).resumed == 3  # with rows of both versions


def test_version_1_rows_with_edited_input_are_rejected(tmp_path):
    content = (STORED_V1 / "batch-results.jsonl").read_bytes()
    (output := tmp_path / "output.jsonl").write_bytes(content)
    edited = write_requests(tmp_path / "input.jsonl", read_jsonl(REQUESTS)[::-1])
    with pytest.raises(RequestError, match="version 1 rows, which resume only with the same input"):
        tk.run_batch(SMOLLM2, edited, output)
    assert output.read_bytes() == content


def test_version_2_row_id_is_stable(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(range(251)) * 4000)
    (tmp_path / "config.json").write_text("{}")
    row = {"id": "batch_req_v2_a6c909019990_e32698ca11b8_80c11637d6da9ce2_1", "line": 1, "error": None}
    (output := tmp_path / "output.jsonl").write_text(json.dumps(row) + "\n")
    requests = write_requests(tmp_path / "input.jsonl", read_jsonl(REQUESTS)[:1])
    assert tk.run_batch(tmp_path, requests, output, tokenizer=SMOLLM2, dtype="float32").resumed == 1


@pytest.mark.parametrize(
    ("settings", "fingerprint"),
    [
        ({}, "d98aef90b9118b1d"),
        ({"dtype": "auto", "tokenizer": None, "max_running": 2}, "d98aef90b9118b1d"),
        ({"names": ["alias"]}, "c2e234032c9b735b"),
        (SETTINGS, "8b1dd09112d4c697"),
    ],
)
def test_fingerprint_matches_release(tmp_path, settings, fingerprint):
    assert count_resumed_rows(SMOLLM2, tmp_path, fingerprint, **settings) == 3


def test_model_directory_fingerprint_matches_release(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(range(251)) * 4000)  # large enough to be sampled
    for name in ("config.json", "tokenizer_config.json", "params.json", "README.md"):
        (tmp_path / name).write_text(name)
    assert count_resumed_rows(tmp_path, tmp_path, "28217807b2297bc2") == 3


def test_fingerprint_reads_existing_engine_keywords():
    """A keyword that Engine no longer has would be left out of the fingerprint without an error."""
    assert {*MODEL_SETTINGS.values(), *V1_SETTINGS.values()} <= set(tk.EngineConfig().to_kwargs())
