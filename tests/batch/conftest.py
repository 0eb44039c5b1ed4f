import shutil

import pytest

from tests.batch.support import build_request, read_results, write_requests
from tests.support import SMOLLM2
from toolkit import hub
from toolkit.batch.job import run_batch
from toolkit.models.synthetic import write_checkpoint


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """A tiny random model with SmolLM2's tokenizer."""
    directory = write_checkpoint(
        tmp_path_factory.mktemp("model"),
        "llama",
        tokenizer=False,
        vocab_size=49152,
        max_position_embeddings=512,
        rope_scaling=None,
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub.fetch(SMOLLM2, name), directory / name)
    return directory


@pytest.fixture(scope="package")
def reference_job(model, tmp_path_factory):
    """An input that takes long enough to interrupt, and the results of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("long")
    rows = [build_request(i, max_tokens=8 + i % 16) if i % 50 != 7 else "{broken" for i in range(400)]
    path = write_requests(directory / "in.jsonl", rows)
    run_batch(model, path, directory / "out.jsonl", progress=False)
    return path, read_results(directory / "out.jsonl")
