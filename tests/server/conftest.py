import pytest

from tests.engine.conftest import create_tiny_engine
from tests.server.agent_support import AGENT_OUTPUT
from tests.server.support import scripted, serve_engine


@pytest.fixture(scope="module")
def real_api(engine):
    """A client of a server for the real model."""
    with serve_engine(engine) as api:
        yield api


@pytest.fixture
def isolated_engine():
    """A small random model for one test, with a context too long to fill during it."""
    with create_tiny_engine(kv_cache_tokens=32768) as engine:
        yield engine


@pytest.fixture(scope="module")
def agent_api():
    """A server with Qwen3's tokenizer, whose model reasons, writes a text and calls a tool twice."""
    with serve_engine(scripted(AGENT_OUTPUT, "qwen3"), names="agent") as api:
        yield api
