import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from safetensors.torch import load as load_safetensors

import toolkit as tk
from tests.hub.mock_hub import DISCONNECT, REPOSITORY
from tests.models.oracle import IDS, assert_same, compute_hf_logits, write_small_checkpoint
from tests.tokens import reference_tokenizers
from toolkit import hub
from toolkit.commands import main
from toolkit.errors import LoadError
from toolkit.instruments.audit.target import read_model_settings
from toolkit.models import open_checkpoint
from toolkit.models.sources import open_model

VERSION_COUNT = 3


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def write_version(directory, index):
    """A model in which every file that a load reads identifies `index`."""
    write_small_checkpoint(
        directory, seed=index, rope_theta=1000.0 + index, max_position_embeddings=128, rope_scaling=None
    )
    reference_tokenizers.write_byte_fallback(directory)
    generation_config = {"eos_token_id": [2, 100 + index], "temperature": 0.5}
    (directory / "generation_config.json").write_text(json.dumps(generation_config))
    template = f"{index}{{{{ messages[0].content }}}}"
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return read_directory(directory)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [write_version(tmp_path_factory.mktemp("version"), index) for index in range(VERSION_COUNT)]


@pytest.fixture
def load_version(versions):
    """Loads the repository, asserts that all files are of one version, and returns its index."""

    def load_version(revision=None):
        checkpoint, tokenizer = open_model(
            REPOSITORY, revision=revision, checkpoint_format="auto", tokenizer=None, tokenizer_mode="auto"
        )
        with checkpoint.open_tensors() as tensors:
            weight = tensors["norm.weight"].read()
        index = int(checkpoint.config.rope.rope_theta) - 1000
        assert torch.equal(
            weight, load_safetensors(versions[index]["model.safetensors"])["model.norm.weight"]
        )
        assert (checkpoint.eos_ids, checkpoint.sampling_defaults) == ((2, 100 + index), {"temperature": 0.5})
        assert tokenizer.chat_template.startswith(str(index))
        return index

    return load_version


def set_offline():
    constants.HF_HUB_OFFLINE = True  # the mock_hub fixture restores it


def download_with_library(filenames):
    """Fills the cache as version 1 of Tokenglass did, with no manifest."""
    for filename in filenames:
        hf_hub_download(REPOSITORY, filename)


def test_engine_reads_one_commit_when_another_is_pushed_during_the_load(mock_hub, versions, tmp_path):
    commit = mock_hub.push_commit(versions[0])
    mock_hub.on_request = lambda request: "/resolve/" in request and mock_hub.push_commit(versions[1])
    options = {"backend": "torch", "dtype": "float32", "kv_cache_tokens": 128, "progress": False}
    write_version(tmp_path / "expected", 0)
    with tk.Engine(REPOSITORY, **options) as engine:
        assert (engine.name, engine.revision) == (REPOSITORY, commit)
        assert engine.tokenizer.chat_template.startswith("0")
        assert_same(engine.logits(IDS), compute_hf_logits(tmp_path / "expected"))
    with tk.Engine(REPOSITORY, revision=commit, tokenizer=REPOSITORY, **options) as engine:
        assert (engine.revision, engine.tokenizer.chat_template[0]) == (commit, "0")
    with tk.Engine(tmp_path / "expected", **options) as engine:
        assert engine.revision is None


def test_hub_mixed_revisions(mock_hub, versions, load_version):
    first_commit = mock_hub.push_commit(versions[0])
    checkpoint = open_checkpoint(REPOSITORY)
    mock_hub.push_commit(versions[1])
    assert load_version() == 1
    assert load_version(first_commit) == 0
    _, tokenizer = open_model(
        checkpoint, revision=None, checkpoint_format="auto", tokenizer=None, tokenizer_mode="auto"
    )
    assert tokenizer.chat_template.startswith("0")
    assert read_model_settings(tokenizer)[0] == {2, 100}
    set_offline()
    assert (load_version(), load_version(first_commit)) == (1, 0)


@pytest.mark.parametrize("ref", ["v1.0", "refs/pr/4"])
def test_revision_selects_a_ref_online_and_offline(mock_hub, versions, load_version, ref):
    mock_hub.push_commit(versions[0])
    mock_hub.push_commit(versions[1], ref)
    assert load_version(ref) == 1
    set_offline()
    assert load_version(ref) == 1
    assert tk.load_tokenizer(REPOSITORY, revision=ref).chat_template.startswith("1")
    with pytest.raises(LoadError, match="not a directory or a cached model, and HF_HUB_OFFLINE is set"):
        load_version()


def test_warm_load_request_count(mock_hub, versions, load_version):
    commit = mock_hub.push_commit(versions[0])
    load_version()
    mock_hub.requests.clear()
    load_version(commit)
    assert mock_hub.requests == []
    load_version()
    mock_hub.fail_requests(".", 429)
    load_version()
    assert mock_hub.requests == [f"GET /api/models/{REPOSITORY}"] * 2


@pytest.mark.parametrize("status", [429, 503, DISCONNECT])
@pytest.mark.parametrize("pattern", ["/api/", "HEAD .*generation_config", "GET .*generation_config"])
@pytest.mark.parametrize("missing", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_hub_error_with_partial_cache(mock_hub, versions, load_version, status, pattern, missing):
    mock_hub.push_commit(versions[0])
    download_with_library(versions[0].keys() - {missing})
    mock_hub.fail_requests(pattern, status, count=1)
    if (missing, pattern[:3], status) == ("generation_config.json", "GET", 503):
        # huggingface_hub does not retry a 5xx on the request for a file's content.
        with pytest.raises(LoadError, match=r"Cannot download generation_config\.json .* HTTP 503"):
            load_version()
    assert load_version() == 0


@pytest.mark.parametrize("has_manifest", [False, True])
def test_persistent_failure_is_named_and_not_remembered(mock_hub, versions, load_version, has_manifest):
    mock_hub.push_commit(versions[0])
    for missing in versions[0]:
        download_with_library(versions[0].keys() - {missing})
        if has_manifest:
            hub.resolve_source(REPOSITORY)
        mock_hub.fail_requests(".", 429)
        with pytest.raises(LoadError, match=r"The cache has no .*, and the hub answered HTTP 429"):
            load_version()
        mock_hub.failures.clear()
        assert load_version() == 0
        shutil.rmtree(constants.HF_HUB_CACHE)


@pytest.mark.parametrize("is_cached_by_version_1", [False, True])
def test_complete_commit_loads_offline_after_a_partial_update(
    mock_hub, versions, load_version, is_cached_by_version_1, caplog
):
    commit = mock_hub.push_commit(versions[0])
    download_with_library(versions[0]) if is_cached_by_version_1 else load_version()
    mock_hub.push_commit(versions[1])
    open_checkpoint(REPOSITORY)  # downloads no weights
    set_offline()
    assert load_version() == 0
    assert f"Loading the earlier commit {commit[:12]}" in caplog.text


@pytest.mark.parametrize("has_generation_config", [False, True])
def test_cache_filled_by_transformers_loads_offline(mock_hub, versions, has_generation_config):
    from transformers import AutoModelForCausalLM

    files = dict(versions[0])
    if not has_generation_config:
        del files["generation_config.json"]
    commit = mock_hub.push_commit(files)
    AutoModelForCausalLM.from_pretrained(REPOSITORY, revision=commit)
    set_offline()
    expected_eos_ids = (2, 100) if has_generation_config else ()
    assert open_checkpoint(REPOSITORY, revision=commit).eos_ids == expected_eos_ids


def test_cache_stays_usable_by_huggingface_hub(mock_hub, versions, load_version):
    commit = mock_hub.push_commit(versions[0])
    load_version()
    set_offline()
    assert Path(hf_hub_download(REPOSITORY, "config.json")).parent.name == commit
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_format_changes_only_to_load_from_the_cache(mock_hub, tmp_path):
    for format in ("hf", "mistral"):
        write_small_checkpoint(tmp_path / "model", "ministral", format=format)
    commit = mock_hub.push_commit(read_directory(tmp_path / "model"))
    mock_hub.fail_requests("params.json", 503)
    with pytest.raises(LoadError, match=r"Cannot download params\.json .* HTTP 503"):
        open_checkpoint(REPOSITORY)
    open_checkpoint(REPOSITORY, format="hf").open_tensors()
    set_offline()
    assert open_checkpoint(REPOSITORY).format == open_checkpoint(REPOSITORY, revision=commit).format == "hf"


def test_additional_chat_templates_are_listed_and_fetched(mock_hub, tmp_path):
    filename = "additional_chat_templates/tool_use.jinja"
    (tmp_path / filename).parent.mkdir()
    (tmp_path / filename).write_text("{{ tools }}")
    mock_hub.push_commit({filename: b"{{ tools }}"})
    for source, is_offline in [(tmp_path, False), (REPOSITORY, False), (REPOSITORY, True)]:
        constants.HF_HUB_OFFLINE = is_offline
        assert hub.list_files(source) == [filename]
        assert hub.fetch(source, filename).read_text() == "{{ tools }}"


def test_invalid_revision_is_rejected(mock_hub, versions, tmp_path, capsys):
    mock_hub.push_commit(versions[0])
    write_version(tmp_path / "model", 0)
    for revision in ("", "../main", "/main", "a//b", 7):
        with pytest.raises(LoadError, match="revision must be a branch, a tag or a commit hash"):
            tk.load_tokenizer(REPOSITORY, revision=revision)
    for source in (tmp_path / "model", tmp_path / "model/tokenizer.json"):
        with pytest.raises(LoadError, match="revision='v1' applies to a hub id"):
            tk.load_tokenizer(source, revision="v1")
    with pytest.raises(LoadError, match="cannot apply to a Checkpoint"):
        tk.Engine(open_checkpoint(tmp_path / "model"), revision="v1")
    assert mock_hub.requests == []
    for command in (
        ["generate", REPOSITORY, "Hi"],
        ["trace", "grammar", REPOSITORY, "--regex=a", "--text=a"],
    ):
        assert main([*command, "--revision", "v9"]) == 2
        assert f"{REPOSITORY} has no revision 'v9'" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(3))
def test_random_pushes_and_failures_never_mix_commits(mock_hub, versions, load_version, seed):
    rng = random.Random(seed)
    has_complete_commit = False
    for _ in range(8):
        head_index = rng.randrange(VERSION_COUNT)
        mock_hub.push_commit(versions[head_index])
        pattern = rng.choice(["/api/", *versions[0]])
        failure_count = rng.choice([0, 1, 1000])
        mock_hub.fail_requests(pattern, rng.choice([429, 500, DISCONNECT]), failure_count)
        try:
            loaded_index = load_version()
        except hub.HubError:
            assert failure_count > 1
        else:
            assert loaded_index == head_index or (pattern == "/api/" and failure_count)
            has_complete_commit, last_index = True, loaded_index
        mock_hub.failures.clear()
        if has_complete_commit:
            set_offline()
            assert load_version() == last_index
            constants.HF_HUB_OFFLINE = False
