"""The commit that a batch job starts and resumes on."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

import toolkit as tk
from tests.batch.support import write_requests
from tests.hub.mock_hub import REPOSITORY
from tests.hub.test_revisions import download_with_library, set_offline, write_version
from tests.support import read_jsonl
from toolkit import hub
from toolkit.batch.identity import JobIdentity
from toolkit.batch.request_file import RequestFile
from toolkit.errors import LoadError, RequestError

SETTINGS = {"backend": "torch", "dtype": "float32", "kv_cache_tokens": 128, "progress": False}
BODY = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0, "logprobs": 1}
V1_CREATED = 1000


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [write_version(tmp_path_factory.mktemp("version"), index) for index in range(2)]


@pytest.fixture
def job(tmp_path):
    """Two identical requests."""
    input_path = write_requests(tmp_path / "in.jsonl", [{"url": "/v1/completions", "body": BODY}] * 2)
    output_path = tmp_path / "out.jsonl"

    def run_job(**settings):
        return tk.run_batch(REPOSITORY, input_path, output_path, **SETTINGS | settings)

    return SimpleNamespace(input_path=input_path, output_path=output_path, run=run_job)


def read_revisions(job):
    return [row.get("revision") for row in read_jsonl(job.output_path)]


def write_v1_rows(job, created_times):
    fingerprint = JobIdentity(
        REPOSITORY, tk.EngineConfig(**SETTINGS), [], RequestFile(job.input_path).digest
    ).v1_fingerprint
    rows = [
        {
            "id": f"batch_req_v1_{fingerprint}_{line}",
            "line": line,
            "response": {"body": {"created": created}},
            "error": None,
        }
        for line, created in enumerate(created_times, 1)
    ]
    write_requests(job.output_path, rows)


def push_and_cache(mock_hub, files, unix_time):
    commit = mock_hub.push_commit(files, commit_time=unix_time)
    download_with_library(files)
    for path in Path(constants.HF_HUB_CACHE).glob(f"*/snapshots/{commit}/*"):
        os.utime(path, (unix_time, unix_time), follow_symlinks=False)
    return commit


def test_job_resumes_on_the_recorded_commit(mock_hub, versions, job):
    commit = mock_hub.push_commit(versions[0])
    job.run()
    first_row, expected_row = read_jsonl(job.output_path)
    job.output_path.write_text(content := json.dumps(first_row) + "\n" + json.dumps(expected_row)[:100])
    new_commit = mock_hub.push_commit(versions[1])
    shutil.rmtree(constants.HF_HUB_CACHE)
    for revision in ("main", new_commit):
        with pytest.raises(RequestError, match=f"--revision {commit} resumes"):
            job.run(revision=revision)
    with pytest.raises(RequestError, match="another model"):
        job.run(dtype="bfloat16")
    assert job.output_path.read_text() == content

    assert job.run().resumed == 1
    assert read_revisions(job) == [commit, commit]
    rows = (read_jsonl(job.output_path)[1], expected_row)
    actual, expected = (row["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"] for row in rows)
    assert actual == pytest.approx(expected, abs=1e-4)
    assert job.run(revision=commit).resumed == 2


@pytest.mark.parametrize(
    "cached_filenames", [[], ["config.json", "generation_config.json", "model.safetensors"]]
)
def test_offline_job_uses_the_same_commit_as_engine(mock_hub, versions, job, cached_filenames):
    commit = push_and_cache(mock_hub, versions[0], 0)
    mock_hub.push_commit(versions[1])
    hub.resolve_source(REPOSITORY)
    download_with_library(cached_filenames)
    set_offline()
    assert job.run().errors == 0
    with tk.Engine(REPOSITORY, **SETTINGS) as engine:
        assert read_revisions(job) == [engine.revision] * 2 == [commit] * 2
    assert job.run(revision="main", tokenizer=REPOSITORY).resumed == 2


def test_finished_offline_job_does_not_import_torch(mock_hub, versions, job):
    mock_hub.push_commit(versions[0])
    job.run()
    mock_hub.push_commit(versions[1])
    hub.resolve_source(REPOSITORY)
    script = (
        "import sys, toolkit as tk;"
        "print(tk.run_batch(*sys.argv[1:], dtype='float32').resumed, 'torch' in sys.modules)"
    )
    variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_ENDPOINT": mock_hub.url}
    command = [sys.executable, "-c", script, REPOSITORY, job.input_path, job.output_path]
    assert subprocess.check_output(command, env=os.environ | variables, text=True) == "2 False\n"


@pytest.mark.parametrize("is_offline", [False, True])
def test_version_1_job_resumes_on_the_commit_cached_before_its_rows(mock_hub, versions, job, is_offline):
    push_and_cache(mock_hub, versions[1], V1_CREATED - 200)
    commit = push_and_cache(mock_hub, versions[0], V1_CREATED - 100)
    mock_hub.push_commit(versions[1])
    tk.Engine(REPOSITORY, **SETTINGS).close()
    write_v1_rows(job, [V1_CREATED])
    constants.HF_HUB_OFFLINE = is_offline
    assert job.run().resumed == 1
    assert read_revisions(job) == [None, commit]


@pytest.mark.parametrize("is_offline", [False, True])
def test_version_1_job_resumes_on_a_head_older_than_its_rows(mock_hub, versions, job, is_offline):
    commit = mock_hub.push_commit(versions[0], commit_time=V1_CREATED - 100)
    if is_offline:
        tk.Engine(REPOSITORY, **SETTINGS).close()
        set_offline()
    write_v1_rows(job, [V1_CREATED])
    assert job.run().resumed == 1
    assert read_revisions(job) == [None, commit]


@pytest.mark.parametrize("has_conflicting_cache", [False, True])
def test_version_1_job_with_unknown_commit_requires_revision(mock_hub, versions, job, has_conflicting_cache):
    commit = push_and_cache(mock_hub, versions[0], V1_CREATED - 200)
    if has_conflicting_cache:
        mock_hub.push_commit(versions[1], commit_time=V1_CREATED - 100)
    else:
        shutil.rmtree(constants.HF_HUB_CACHE)
        mock_hub.push_commit(versions[1], commit_time=V1_CREATED + 100)
    write_v1_rows(job, [V1_CREATED] * 2)
    assert job.run().resumed == 2  # a finished job needs no commit

    write_v1_rows(job, [V1_CREATED])
    with pytest.raises(RequestError, match=r"cannot be determined .* --revision"):
        job.run()
    assert read_revisions(job) == [None]
    assert job.run(revision=commit).resumed == 1
    assert job.run().resumed == 2
    assert read_revisions(job) == [None, commit]


@pytest.fixture
def get_worker_config(monkeypatch):
    """Calls `answer_dataset` without a cluster, and returns what Ray would send to each worker."""
    import pyarrow as pa

    from toolkit.batch import distributed

    for name in ("plan_cluster_placement", "warn_if_cluster_is_busy", "_start_tracker"):
        monkeypatch.setattr(
            distributed, name, Mock(return_value=Mock(worker_count=2, thread_count=1, resources={}))
        )
    dataset = Mock(schema=lambda: SimpleNamespace(names=["text"], types=[pa.string()]))

    def get_worker_config(model, **settings):
        tk.answer_dataset(dataset, model, **settings)
        config, _ = dataset.map_batches.call_args.kwargs["fn_constructor_args"]
        return pickle.loads(pickle.dumps(config))

    return get_worker_config


def test_answer_dataset_passes_one_commit_to_its_workers(mock_hub, versions, get_worker_config):
    commit = mock_hub.push_commit(versions[0])
    assert get_worker_config(REPOSITORY).engine_config == tk.EngineConfig(revision=commit)
    assert mock_hub.requests == [f"GET /api/models/{REPOSITORY}"]


@pytest.mark.parametrize("is_offline", [False, True])
def test_answer_dataset_pins_tokenizer_from_another_repository(
    mock_hub, versions, get_worker_config, tmp_path_factory, is_offline
):
    write_version(model_directory := tmp_path_factory.mktemp("model"), 2)
    mock_hub.push_commit(versions[0])
    expected_template = tk.load_tokenizer(REPOSITORY).chat_template
    if is_offline:  # the newest cached commit has no files, so it must be skipped
        mock_hub.push_commit(versions[1])
        hub.resolve_source(REPOSITORY)
        set_offline()
    config = get_worker_config(model_directory, tokenizer=REPOSITORY, backend="torch", kv_cache_tokens=128)

    constants.HF_HUB_OFFLINE = False
    mock_hub.push_commit(versions[1])
    assert tk.load_tokenizer(REPOSITORY).chat_template != expected_template
    with config.load_engine() as engine:
        assert engine.tokenizer.chat_template == expected_template


def test_mistyped_hub_id_leaves_no_output_file(mock_hub, job):
    with pytest.raises(LoadError, match="no such model"):
        tk.run_batch(REPOSITORY + "-typo", job.input_path, job.output_path)
    assert not job.output_path.exists()


def test_row_limited_by_context_is_kept_until_deleted(mock_hub, versions, job):
    mock_hub.push_commit(versions[0])
    body = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
    write_requests(job.input_path, [{"url": "/v1/chat/completions", "body": body}])

    def count_tokens(max_model_len):
        job.run(max_model_len=max_model_len)
        return read_jsonl(job.output_path)[0]["response"]["body"]["usage"]["total_tokens"]

    assert (count_tokens(16), count_tokens(32)) == (16, 16)
    job.output_path.write_text("")
    assert count_tokens(32) == 32
