"""Inputs that several test packages share."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
STORED_V1 = ROOT / "tests/data/stored-v1"  # files that a release wrote; never regenerate them
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


FIELD_CASES = {case["id"]: case for case in read_jsonl(ROOT / "data/cases/field-reports.jsonl")}


def require_external_dataset(name):
    """The path of a third-party dataset, stored outside the repository. Skips the test if it is missing."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the external dataset {name} is missing from {path.parent}")
    return path
