"""A worker's crash limits, with a real CrashTracker and without a cluster."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from toolkit.batch.crash_tracker import CrashTracker
from toolkit.errors import EngineError

pytest.importorskip("ray")

from toolkit.batch import worker


class LocalActorHandle:
    def __init__(self, instance):
        self._instance = instance

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self._instance, name))


@pytest.fixture
def start_worker(monkeypatch):
    """Ray restarts a dead actor by calling its constructor again, under the same actor id."""
    tracker = LocalActorHandle(CrashTracker())
    monkeypatch.setattr(worker.EngineWorker, "_send_heartbeats", lambda self, worker_id: None)

    def start_worker(actor_id, load_engine):
        context = SimpleNamespace(get_actor_id=lambda: actor_id)
        fake_ray = SimpleNamespace(get=lambda value: value, get_runtime_context=lambda: context)
        monkeypatch.setattr(worker, "ray", fake_ray)
        return worker.EngineWorker(Mock(model="m", thread_count=None, load_engine=load_engine), tracker)

    return start_worker


def test_worker_is_not_restarted_after_64_crashes(start_worker):
    load_engine = Mock()
    for _ in range(64):
        start_worker("first", load_engine)
    with pytest.raises(EngineError, match="It died 64 times;"):
        start_worker("first", load_engine)
    assert load_engine.call_count == 64

    start_worker("second", load_engine)  # the limit is for each worker
    assert load_engine.call_count == 65


def test_only_consecutive_load_crashes_count_towards_the_load_limit(start_worker):
    for is_crash in (True, False, True, True):
        if is_crash:
            with pytest.raises(SystemExit):
                start_worker("first", Mock(side_effect=SystemExit))
        else:
            start_worker("first", Mock())
    with pytest.raises(EngineError, match="It died 2 times while loading m"):
        start_worker("first", Mock())
