"""Slow grammar work is limited for each request, ends with the request, and affects no other."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, repeat
from unittest.mock import Mock

import psutil
import pytest

from tests.grammar.matcher_helpers import accept_tokens, for_each_backend, get_allowed_ids
from tests.grammar.slow_specs import EndlessSpec
from tests.support import SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar import compile_grammar, compiler, inline_state, limits, worker_pool
from toolkit.grammar.backend import Source, create_backend, get_backend
from toolkit.grammar.budget import GrammarBudget, use_compile_budget
from toolkit.grammar.inline_state import InlineState
from toolkit.grammar.output_grammar import compile_output_grammar
from toolkit.tokens.layout import Layout

AMBIGUOUS_GRAMMAR = 'start: s\ns: s s | s s s | "a"'
BACKTRACKING_SCHEMA = {"not": {"pattern": "^(a|aa)+$"}}
BACKTRACKING_TEXT = json.dumps("a" * 80 + "!")
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
PERSON_TEXT = '{"name": "Ada Lovelace", "age": 36}'


@pytest.fixture
def tokenizer():
    return load_real_tokenizer("smollm2")


@pytest.fixture
def executor():
    with ThreadPoolExecutor(20) as executor:
        yield executor


@pytest.fixture
def create_budget(executor):
    """Cancels the budgets before the executor waits for its threads."""
    budgets = []
    yield lambda: budgets.append(GrammarBudget()) or budgets[-1]
    for budget in budgets:
        budget.cancel()


@pytest.fixture
def no_time_limits(monkeypatch):
    for name in ("COMPILE_SECONDS", "MATCH_SECONDS", "VALIDATION_SECONDS"):
        monkeypatch.setattr(limits, name, 1e6)


def wait_until(predicate):
    deadline = time.monotonic() + 300
    while not (result := predicate()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_slow_workers(handle, num_workers=1):
    """The pids of workers that are in a call at reduced priority."""

    def find_pids():
        workers = [worker for worker in handle.pool.workers if worker.call_start and worker.niceness]
        return len(workers) >= num_workers and [worker.pid for worker in workers]

    return wait_until(find_pids)


def compile_with_budget(handle, spec, budget):
    with use_compile_budget(budget):
        return compiler.compile_constraint(handle, spec)


@for_each_backend
def test_matching_limit_is_shared_by_the_sequences_of_one_request(tokenizer, backend, monkeypatch):
    monkeypatch.setattr(limits, "MATCH_SECONDS", 0.05)
    monkeypatch.setattr(limits, "MATCH_SECONDS_PER_POSITION", 0)
    output_grammar, budget = (
        compile_output_grammar(tokenizer, Layout(), grammar=AMBIGUOUS_GRAMMAR, backend=backend),
        GrammarBudget(),
    )
    first, second = output_grammar.matcher(budget), output_grammar.matcher(budget)
    assert budget.is_slow
    (token,) = tokenizer.encode("aaaa")
    with pytest.raises(GrammarError, match=r"limit of 0\.05 seconds"):
        accept_tokens(first, repeat(token))
    with pytest.raises(GrammarError, match=r"limit of 0\.05 seconds"):
        get_allowed_ids(accept_tokens(second, [token]), len(tokenizer))
    monkeypatch.undo()
    assert accept_tokens(output_grammar.matcher(GrammarBudget()), [token]).is_token_allowed(
        tokenizer.eos_ids[0]
    )


def test_matching_limit_covers_a_regex_on_xgrammar(tokenizer, monkeypatch):
    monkeypatch.setattr(limits, "MATCH_SECONDS", 0.05)
    monkeypatch.setattr(limits, "MATCH_SECONDS_PER_POSITION", 0)
    matcher = compile_grammar(tokenizer, regex=r"(\w+\s?){1,300}", backend="xgrammar").matcher()
    with pytest.raises(GrammarError, match=r"limit of 0\.05 seconds"):
        for token in tokenizer.encode("international " * 100):
            get_allowed_ids(accept_tokens(matcher, [token]), len(tokenizer))


@pytest.mark.usefixtures("no_time_limits")
def test_cancel_kills_matching_and_spares_a_request_with_the_same_grammar(tokenizer, executor, create_budget):
    output_grammar, budget = (
        compile_output_grammar(tokenizer, Layout(), grammar=AMBIGUOUS_GRAMMAR),
        create_budget(),
    )
    (token,) = tokenizer.encode("aaaa")
    bystander = accept_tokens(output_grammar.matcher(create_budget()), [token])
    future = executor.submit(output_grammar.answer.create_state(budget).accept_prefix, [token] * 100_000)
    (pid,) = wait_for_slow_workers(get_backend("llguidance", tokenizer, None))
    budget.cancel()
    with pytest.raises(GrammarError, match="cancelled"):
        future.result()
    wait_until(lambda: has_exited(pid))
    with pytest.raises(GrammarError, match="cancelled"):
        output_grammar.matcher(budget).forced_tokens()
    assert accept_tokens(bystander, [token]).is_token_allowed(tokenizer.eos_ids[0])


def test_matcher_survives_the_loss_of_its_worker(tokenizer):
    """Each new worker deserializes the grammar and replays the tokens."""
    grammar = compile_grammar(tokenizer, json_schema=PERSON, backend="xgrammar")
    tokens, pool = tokenizer.encode(PERSON_TEXT), get_backend("xgrammar", tokenizer, None).pool

    def collect_masks(kill_interval):
        matcher, masks = grammar.matcher(), []
        for index, token in enumerate(tokens, 1):
            masks.append(get_allowed_ids(accept_tokens(matcher, [token]), len(tokenizer)).tolist())
            for worker in pool.workers if index % kill_interval == 0 else ():
                if not has_exited(worker.pid):
                    os.kill(worker.pid, signal.SIGKILL)
                    wait_until(lambda pid=worker.pid: has_exited(pid))
        return masks

    assert collect_masks(kill_interval=1000) == collect_masks(kill_interval=5)


@pytest.mark.parametrize(("seconds_per_unit", "expected_type"), [(0, str), (1e6, Source)])
def test_xgrammar_restores_the_same_grammar_from_either_form(
    tokenizer, monkeypatch, seconds_per_unit, expected_type
):
    monkeypatch.setattr(
        "toolkit.grammar.xgrammar_backend._SERIALIZATION_SECONDS_PER_RULE_CHARACTER", seconds_per_unit
    )
    backend = create_backend("xgrammar", get_backend("xgrammar", tokenizer, None).vocabulary)
    state, serialized_grammar = backend.compile(Source("json", PERSON))
    restored = backend.deserialize(serialized_grammar)
    assert isinstance(serialized_grammar, expected_type)
    for token in tokenizer.encode(PERSON_TEXT):
        assert (
            (state.compute_bitmask() == restored.compute_bitmask()).all()
            and state.accept_token(token)
            and restored.accept_token(token)
        )


def test_matcher_stays_in_a_worker_that_was_deprioritized_while_it_restored(tokenizer, monkeypatch):
    output_grammar, budget = (
        compile_output_grammar(tokenizer, Layout(), grammar="start: /[a-y ]+/"),
        GrammarBudget(),
    )
    methods, call = [], worker_pool.Worker.call

    def call_with_slow_load(worker, method, *args, **options):
        methods.append(method)
        if method == "load_state":
            worker.set_niceness(worker_pool._LOW_NICENESS)
        return call(worker, method, *args, **options)

    monkeypatch.setattr(worker_pool.Worker, "call", call_with_slow_load)
    first_token, *tokens = tokenizer.encode("one two three four five")
    original = accept_tokens(output_grammar.matcher(budget), [first_token])
    matcher = original.copy()
    accept_tokens(original, tokens)  # the worker no longer has the state that was copied
    accept_tokens(matcher, tokens[:1])
    del methods[:]
    accept_tokens(matcher, tokens[1:])
    assert budget.is_slow_to_restore and methods == ["update_state"] * (len(tokens) - 1)


def test_remote_matcher_makes_one_round_trip_for_each_token(tokenizer, monkeypatch):
    output_grammar = compile_output_grammar(tokenizer, Layout(), regex="[a-z ]+", backend="xgrammar")
    calls, call = [], worker_pool.Worker.call
    monkeypatch.setattr(worker_pool.Worker, "call", lambda *a, **k: (call(*a, **k), calls.append(a[1]))[0])
    matcher, tokens = output_grammar.matcher(GrammarBudget()), tokenizer.encode("one two three four")
    assert not calls
    matcher.forced_tokens()
    for token in tokens:
        matcher.accept_token(token)
        assert not matcher.forced_tokens() and not matcher.is_finished()
        assert len(get_allowed_ids(matcher, len(tokenizer))) > 1000
    assert calls.count("update_state") == 1 + len(tokens)


def test_ordinary_request_uses_no_worker(tokenizer, monkeypatch):
    monkeypatch.setattr(limits, "INLINE_SECONDS", 10)
    monkeypatch.setattr(worker_pool.WorkerPool, "run", lambda *_, **__: pytest.fail("used a worker"))
    output_grammar, budget = compile_output_grammar(tokenizer, Layout(), json_schema=PERSON), GrammarBudget()
    assert accept_tokens(output_grammar.matcher(budget), tokenizer.encode(PERSON_TEXT)).is_finished()
    assert output_grammar.parse(PERSON_TEXT, [], budget) == json.loads(PERSON_TEXT) and not budget.is_slow


@pytest.mark.parametrize(("num_slow_calls", "is_slow"), [(1, False), (3, True)])
def test_inline_matcher_moves_to_a_worker_once_it_is_slow(
    tokenizer, executor, monkeypatch, num_slow_calls, is_slow
):
    monkeypatch.setattr(limits, "INLINE_SECONDS", 10)
    output_grammar, budget = compile_output_grammar(tokenizer, Layout(), json_schema=PERSON), GrammarBudget()
    matcher, tokens = output_grammar.matcher(budget), tokenizer.encode(PERSON_TEXT)
    budget.is_metered = True
    monkeypatch.setattr(gc, "get_count", lambda: (0, 0, 0))  # a call with a collection is not charged
    monkeypatch.setattr(inline_state, "thread_time", count(step=0.02).__next__)
    accept_tokens(matcher, tokens[:num_slow_calls])
    monkeypatch.setattr(inline_state, "thread_time", lambda: 0)
    accept_tokens(matcher, tokens[num_slow_calls:5])
    assert budget.is_slow == is_slow and budget.worker_pid is None  # this thread's calls stay inline
    expected = get_allowed_ids(accept_tokens(output_grammar.matcher(), tokens[:5]), len(tokenizer)).tolist()
    assert executor.submit(get_allowed_ids, matcher, len(tokenizer)).result().tolist() == expected
    assert (budget.worker_pid is not None) == is_slow


@pytest.mark.parametrize("constraint", [{"regex": "(ab){20000}"}, {"json_schema": {"const": "ab " * 9000}}])
def test_constraint_with_a_long_forced_run_is_slow_from_the_start(tokenizer, constraint):
    budget = GrammarBudget()
    compile_output_grammar(tokenizer, Layout(), **constraint).matcher(budget)
    assert budget.is_slow


def test_compilation_timeout_kills_the_worker(tokenizer, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 0.1)
    handle, pids, close = get_backend("llguidance", tokenizer, None), [], worker_pool.Worker.close
    monkeypatch.setattr(worker_pool.Worker, "close", lambda worker: (pids.append(worker.pid), close(worker)))
    with pytest.raises(GrammarError, match=r"took over 0\.1 seconds to compile"):
        compiler.compile_constraint(handle, EndlessSpec("timeout"))
    wait_until(lambda: has_exited(pids[-1]))


@pytest.mark.usefixtures("no_time_limits")
def test_shared_compilation_ends_with_its_last_waiter(tokenizer, executor, create_budget):
    handle, spec = get_backend("llguidance", tokenizer, None), EndlessSpec("shared")
    budgets = [create_budget(), create_budget()]
    futures = [executor.submit(compile_with_budget, handle, spec, budget) for budget in budgets]
    (pid,) = wait_for_slow_workers(handle)
    job = compiler._jobs[handle, spec]
    wait_until(lambda: len(job.waiters) == 2)
    for budget, future in zip(budgets, futures, strict=True):
        assert not job.budget.is_cancelled and not has_exited(pid)
        budget.cancel()
        with pytest.raises(GrammarError, match="cancelled"):
            future.result()
    wait_until(lambda: has_exited(pid))


@pytest.mark.usefixtures("no_time_limits")
def test_keyboard_interrupt_kills_the_compilation(tokenizer, executor):
    handle = get_backend("llguidance", tokenizer, None)
    pids = executor.submit(wait_for_slow_workers, handle)
    pids.add_done_callback(lambda _: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            compiler.compile_constraint(handle, EndlessSpec("interrupted"))
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    wait_until(lambda: all(map(has_exited, pids.result())))


@for_each_backend
@pytest.mark.usefixtures("no_time_limits")
def test_sixteen_slow_compilations_block_no_ordinary_one(tokenizer, backend, executor, create_budget):
    handle, budget = get_backend(backend, tokenizer, None), create_budget()
    futures = [executor.submit(compile_with_budget, handle, EndlessSpec(str(i)), budget) for i in range(16)]
    pids = wait_for_slow_workers(handle, 16)
    wait_until(lambda: all(psutil.Process(pid).nice() > 0 for pid in pids))
    assert compile_grammar(tokenizer, choices=["beside", "sixteen"], backend=backend).accepts("beside")
    assert compile_grammar(tokenizer, json_schema={"const": 16}, backend=backend).accepts("16")
    assert not any(future.done() for future in futures)
    budget.cancel()
    assert all(isinstance(future.exception(), GrammarError) for future in futures)
    wait_until(lambda: all(map(has_exited, pids)))


def test_burst_of_slow_calls_has_five_above_the_lowest_priority(
    tokenizer, executor, create_budget, monkeypatch
):
    pool = worker_pool.WorkerPool("llguidance", get_backend("llguidance", tokenizer, None).pool.vocabulary)
    barrier, start, start_lock = threading.Barrier(7), worker_pool.Worker.start, threading.Lock()

    def start_after_all_calls_arrive(worker, *args):
        barrier.wait()
        start(worker, *args)
        start_lock.acquire()  # until the worker has its level

    def read_niceness(worker):
        start_lock.release()
        barrier.wait()
        return worker.niceness, psutil.Process(worker.pid).nice()

    monkeypatch.setattr(worker_pool.Worker, "start", start_after_all_calls_arrive)
    futures = [executor.submit(pool.run, read_niceness, create_budget(), True) for _ in range(7)]
    inherited_niceness = psutil.Process().nice()
    assert sorted(future.result() for future in futures) == [
        (level, max(level, inherited_niceness)) for level in (5, 10, 10, 10, 10, 19, 19)
    ]


def test_request_leaves_the_lowest_priority_once_other_slow_calls_have_ended(tokenizer):
    pool = worker_pool.WorkerPool("llguidance", get_backend("llguidance", tokenizer, None).pool.vocabulary)
    budget = GrammarBudget()

    def get_niceness():
        return pool.run(lambda worker: worker.niceness, budget, is_background=True)

    pool.run(lambda worker: worker.set_niceness(19), budget, is_background=True)
    assert pool.run(lambda _: get_niceness(), GrammarBudget(), is_background=True) == 19
    assert get_niceness() == 5


def test_validation_limit_is_shared_by_the_sequences_of_one_request(tokenizer, monkeypatch):
    monkeypatch.setattr(limits, "VALIDATION_SECONDS", 0.1)
    output_grammar, budget = (
        compile_output_grammar(tokenizer, Layout(), json_schema=BACKTRACKING_SCHEMA),
        GrammarBudget(),
    )
    for text in [BACKTRACKING_TEXT, '"valid"']:
        with pytest.raises(GrammarError, match=r"took over 0\.1\d* seconds to validate"):
            output_grammar.parse(text, [], budget)
    assert output_grammar.parse('"valid"', [], GrammarBudget()) == "valid"


def test_validation_limit_grows_with_the_text():
    budget = GrammarBudget()
    for _ in range(128):
        assert budget.start_validation(10_000) > 0.05
        budget.charge_validation(0.05)


@pytest.mark.usefixtures("no_time_limits")
def test_cancel_kills_validation(tokenizer, executor, create_budget):
    output_grammar, budget = (
        compile_output_grammar(tokenizer, Layout(), json_schema=BACKTRACKING_SCHEMA),
        create_budget(),
    )
    futures = [executor.submit(output_grammar.parse, BACKTRACKING_TEXT, [], budget) for _ in range(8)]
    (pid,) = wait_for_slow_workers(get_backend("llguidance", tokenizer, None))
    budget.cancel()
    assert all("cancelled" in str(future.exception()) for future in futures)
    wait_until(lambda: has_exited(pid))


def test_workers_print_nothing_ignore_sigint_and_end_with_a_killed_parent(tmp_path):
    script = tmp_path / "without_main_guard.py"
    script.write_text(f"""
import toolkit as tk
from tests.grammar.slow_specs import EndlessSpec
from toolkit.grammar import backend, compiler, limits
limits.COMPILE_SECONDS = 1e6
print("started", flush=True)
handle = backend.get_backend("llguidance", tk.load_tokenizer({SMOLLM2!r}), None)
compiler.compile_constraint(handle, EndlessSpec(""))
""")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    parent = psutil.Popen([sys.executable, script], env=environment, stdout=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: any(child.nice() > parent.nice() for child in parent.children(recursive=True)))
        children = parent.children(recursive=True)
        for child in children:
            assert os.getpgid(child.pid) != os.getpgid(parent.pid)
            child.send_signal(signal.SIGINT)
        used_seconds = children[-1].cpu_times().user
        wait_until(lambda: children[-1].cpu_times().user > used_seconds + 0.02)
        assert len(children) == 2 and not any(has_exited(child.pid) for child in children)
    finally:
        parent.kill()
    assert parent.communicate()[0] == "started\n"
    wait_until(lambda: all(has_exited(child.pid) for child in children))


def test_refund_grows_with_the_number_of_sequences():
    def charge_tokens(budget):
        for position in range(1, 50):
            for _ in range(32):
                budget.start_matching(position)
                budget.charge_matching(0.015)

    charge_tokens(GrammarBudget(num_sequences=32))
    with pytest.raises(GrammarError, match="50 ms per token"):
        charge_tokens(GrammarBudget())


def test_garbage_collections_exempt_only_one_slow_call():
    def compute_slow_bitmask():
        gc.collect(0)
        start = time.thread_time()
        while time.thread_time() - start < 0.02:
            pass

    budget = GrammarBudget()
    state = InlineState(Mock(compute_bitmask=compute_slow_bitmask), None, budget, [])
    for _ in range(5):
        state.compute_bitmask()
    assert budget.is_slow
