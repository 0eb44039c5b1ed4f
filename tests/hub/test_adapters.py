"""Adapters on the hub."""

import json

import pytest

from tests.hub.mock_hub import REPOSITORY
from toolkit.batch.pinning import resolve_commit
from toolkit.engine.config import EngineConfig
from toolkit.errors import LoadError


def test_a_job_requires_a_hub_adapter_to_pin_its_base(mock_hub):
    def push_adapter(revision):
        config = {"base_model_name_or_path": "example/base", "revision": revision}
        files = {"adapter_config.json": json.dumps(config).encode(), "adapter_model.safetensors": b""}
        return mock_hub.push_commit(files)

    push_adapter("main")
    with pytest.raises(LoadError, match="cannot pin the base model"):
        resolve_commit(REPOSITORY, EngineConfig())
    commit = push_adapter("a" * 40)
    assert resolve_commit(REPOSITORY, EngineConfig()) == commit
