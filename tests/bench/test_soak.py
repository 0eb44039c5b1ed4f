import json
from collections import defaultdict

import httpx
import pytest

import toolkit as tk
from tests.engine.conftest import create_tiny_engine
from tests.engine.scripted import create_tiny_checkpoint
from tests.engine.test_draft_model import force_draft_model
from tests.support import SMOLLM2
from toolkit.bench import soak as module
from toolkit.bench.api_clients import CHAT_APIS, IncompleteResponseError
from toolkit.bench.soak_load import LoadGenerator
from toolkit.client.errors import RequestTimeoutError
from toolkit.commands import main
from toolkit.grammar import limits
from toolkit.grammar.budget import GrammarBudget
from toolkit.models.synthetic import write_checkpoint
from toolkit.server.metrics import Metrics


@pytest.fixture
def tiny():
    with create_tiny_engine(kv_cache_tokens=512) as engine:
        yield engine


@pytest.fixture
def drafting_engine():
    """The draft model has other weights than the model, so only some of its tokens are accepted."""
    draft_model = create_tiny_checkpoint(49152, num_hidden_layers=1)
    with create_tiny_engine(kv_cache_tokens=512, draft_model=draft_model) as engine:
        yield engine


def test_short_soak_covers_every_route_and_finds_no_problem(tiny, monkeypatch):
    statuses_by_route = defaultdict(set)
    monkeypatch.setattr(
        Metrics, "record_request", lambda _, route, status, seconds: statuses_by_route[route].add(status)
    )
    report = module.soak(tiny, requests=500)
    assert report.ok, str(report)
    assert set(report.sent) == set(module.REQUEST_WEIGHTS)
    assert report.preemptions > 0

    with tk.serve(tiny) as server:
        routes = httpx.get(f"{server.url}/openapi.json", trust_env=False).json()["paths"]
    soaked_routes = {route.replace(":path", "") for route, seen in statuses_by_route.items() if 200 in seen}
    assert soaked_routes >= routes.keys()
    assert 499 in statuses_by_route["/v1/messages"]
    assert max(set().union(*statuses_by_route.values())) < 500


@pytest.mark.slow
def test_full_soak_finds_no_problem(tmp_path, capsys):
    model = write_checkpoint(tmp_path, "llama", tokenizer=False, vocab_size=49152)
    assert main(["soak", str(model), "--tokenizer", SMOLLM2, "--requests", "100000"]) == 0
    assert "After 100,000 requests at concurrency 64" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("request_count", "min_preemptions"), [(200, 0), pytest.param(20_000, 1, marks=pytest.mark.slow)]
)
def test_soak_with_a_draft_model_finds_no_problem(drafting_engine, request_count, min_preemptions, caplog):
    # By its measured cost, the engine would soon stop running a model that is as large as the target.
    results = force_draft_model(drafting_engine, max_result_count=10_000)
    report = module.soak(drafting_engine, requests=request_count, concurrency=32)
    assert report.ok, str(report)
    assert report.preemptions >= min_preemptions and set(results) == {True, False}
    assert "draft model failed" not in caplog.text


def test_soak_detects_leaked_blocks_of_the_draft_model(drafting_engine, monkeypatch):
    force_draft_model(drafting_engine)
    manager = drafting_engine.core.proposer.model_drafter.model.executor.kv_cache_manager
    monkeypatch.setattr(manager, "free_sequence", lambda _: None)
    monkeypatch.setattr(module, "DRAIN_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(module, "REQUEST_WEIGHTS", {"tokenize": 1})
    assert "KV cache blocks that were never freed" in module.soak(drafting_engine, 2, 1).problems[0]


def test_slow_grammar_may_exceed_the_matching_limit(tiny, monkeypatch):
    errors = []
    exhaust_matching = GrammarBudget.exhaust_matching
    monkeypatch.setattr(
        GrammarBudget, "exhaust_matching", lambda self: errors.append(exhaust_matching(self)) or errors[-1]
    )
    monkeypatch.setattr(module, "REQUEST_WEIGHTS", {"slow_grammar": 1})
    monkeypatch.setattr("toolkit.bench.soak_load.MATCH_LIMIT_PROBABILITY", 1)
    monkeypatch.setattr(limits, "MATCH_SECONDS", 0.05)
    monkeypatch.setattr(limits, "MATCH_SECONDS_PER_POSITION", 0)
    monkeypatch.setattr(limits, "MATCH_SECONDS_PER_TOKEN", 0)
    report = module.soak(tiny, requests=6, concurrency=2)
    assert report.ok and errors, str(report)


@pytest.mark.parametrize("api", CHAT_APIS, ids=lambda api: api.name)
def test_error_event_is_reported_in_each_api(tiny, api):
    def raise_error(step, logits):
        raise RuntimeError("injected")

    with tk.serve(tiny) as server, tiny.register_forward_hook(raise_error):
        response = httpx.post(server.url + api.path, json=api.build_body("Hi", stream=True), trust_env=False)
    with pytest.raises(IncompleteResponseError, match="injected"):
        api.parse_output(response.text)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ({"choices": []}, "[] instead of [0"),
        ({"choices": [{"index": 0, "token_ids": [], "logprobs": {"token_logprobs": []}}]}, "instead of ["),
        ({}, "a malformed response"),
    ],
)
def test_empty_or_malformed_response_is_reported(tiny, monkeypatch, response, expected):
    monkeypatch.setattr(module, "REQUEST_WEIGHTS", {"free_text": 1})
    monkeypatch.setattr(LoadGenerator, "fetch_text", lambda *_: json.dumps(response))
    problems = module.soak(tiny, requests=4, concurrency=1).problems
    assert [expected in problem for problem in problems[:4]] == [True] * 4


def test_timeout_stops_the_soak_and_counts_only_sent_requests(tiny, monkeypatch):
    def raise_timeout(*_):
        raise RequestTimeoutError

    monkeypatch.setattr(module, "REQUEST_WEIGHTS", {"free_text": 1})
    monkeypatch.setattr(LoadGenerator, "fetch_text", raise_timeout)
    assert module.soak(tiny, requests=10, concurrency=1).sent == {"free_text": 1}


def test_soak_detects_errors_leaks_and_batch_dependent_logprobs(tiny, monkeypatch):
    manager, leaked_buffers = tiny.core.scheduler.kv_cache_manager, []

    def inject_faults(step, logits):
        leaked_buffers.append(b"x" * 2**17)
        if len(step.sequences) > 1 and tiny.stats().steps % 20 == 0:
            raise RuntimeError("injected")
        return logits * len(step.sequences)

    monkeypatch.setattr(module, "DRAIN_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(module, "MAX_GROWTH_MIB", 2)
    monkeypatch.setattr(manager, "num_blocks", manager.num_blocks + 1)
    tiny.register_forward_hook(inject_faults)
    problems = " ".join(module.soak(tiny, requests=120, concurrency=8).problems)
    for expected in (
        "injected",
        "but in isolation",
        "1 KV cache blocks that were never freed",
        "memory growth",
    ):
        assert expected in problems
