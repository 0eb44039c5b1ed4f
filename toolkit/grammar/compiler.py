"""Compiles and validates a constraint: in this process while that is fast, or else in a worker."""

import _thread
import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from toolkit.errors import GrammarError
from toolkit.grammar import limits
from toolkit.grammar.backend import BackendHandle
from toolkit.grammar.budget import GrammarBudget, create_blocking_budget
from toolkit.grammar.cache import Cache
from toolkit.grammar.grammar_state import GrammarState
from toolkit.grammar.inline_state import InlineState
from toolkit.grammar.protocol import CompileResult
from toolkit.grammar.remote_state import RemoteGrammar, RemoteState, generate_id
from toolkit.grammar.specs import Spec, TextValidator, compile_spec, import_schema_modules
from toolkit.grammar.worker_pool import Worker, call_with_restore
from toolkit_kernels.locks import call_with_lock

if TYPE_CHECKING:
    from toolkit.grammar.schema_subset import UnenforcedKeyword

MAX_CACHED_GRAMMARS = 128
_POLL_SECONDS = 0.05

BudgetedState = InlineState | RemoteState


@dataclass(frozen=True, eq=False)
class CompiledConstraint:
    """Requests that differ only in their stop ids share one."""

    spec: Spec
    remote: RemoteGrammar
    unenforced: tuple["UnenforcedKeyword", ...]
    inline_state: GrammarState | None  # only ever copied; None if all matching runs in workers
    inline_validator: TextValidator | None

    def create_state(self, budget: GrammarBudget) -> BudgetedState:
        """The initial state. This does not block."""
        if self.inline_state is None:
            return RemoteState(self.remote, budget)
        return InlineState(self.inline_state.copy(), self.remote, budget, [])

    def validate(self, text: str, budget: GrammarBudget, tool_name: str | None = None) -> Any:
        """The JSON value of a valid text, or the text itself for a constraint that is not JSON."""
        return call_with_lock(budget.validation_lock, lambda: self._validate(text, budget, tool_name))

    def _validate(self, text: str, budget: GrammarBudget, tool_name: str | None) -> Any:
        timeout = budget.start_validation(len(text))
        if validator := self.inline_validator:
            start = time.thread_time()
            try:
                inline_timeout = min(timeout, limits.INLINE_SECONDS)
                return limits.call_with_cpu_timeout(lambda: validator(text, tool_name), inline_timeout)
            except TimeoutError:
                timeout -= time.thread_time() - start
            finally:
                budget.charge_validation(time.thread_time() - start)
        if timeout <= 0:
            raise budget.exhaust_validation()
        try:
            self.remote.pool.run(
                lambda worker: self._validate_in_worker(worker, text, tool_name, budget, timeout),
                budget,
                is_background=timeout < limits.VALIDATION_SECONDS - 2 * limits.INLINE_SECONDS,
            )
            return json.loads(text) if self.spec.is_json else text
        except TimeoutError:
            raise budget.exhaust_validation() from None
        except RecursionError:
            raise GrammarError("The reply is nested too deeply to validate.") from None

    def _validate_in_worker(
        self, worker: Worker, text: str, tool_name: str | None, budget: GrammarBudget, timeout: float
    ) -> None:
        def call(method: str, *args: Any, cpu_timeout: float = timeout) -> Any:
            return worker.call(method, self.remote.id, *args, budget=budget, cpu_timeout=cpu_timeout)

        try:
            if self.spec.has_validator:
                call_with_restore(
                    worker,
                    lambda: call("validate", text, tool_name),
                    lambda: call("load_validator", self.spec, cpu_timeout=limits.COMPILE_SECONDS),
                )
                return
            tokens = self.remote.pool.vocabulary.encode_bytes(text.encode(errors="surrogatepass"))
            worker.last_call_seconds = 0  # no call is made if the text cannot be encoded
            is_match, _ = call_with_restore(
                worker,
                lambda: tokens is not None and call("is_complete_match", tokens),
                lambda: self.remote.load(worker, budget),
            )
            if not is_match:
                raise GrammarError("The reply does not follow the grammar.")
        finally:
            budget.charge_validation(worker.last_call_seconds)


@dataclass(eq=False)
class _Job:
    """A compilation in a worker. It is cancelled when the last caller stops waiting for it."""

    budget: GrammarBudget = field(default_factory=GrammarBudget)
    waiters: set[SimpleQueue[CompiledConstraint | BaseException]] = field(default_factory=set)


_Key = tuple[BackendHandle, Spec]
_cache: Cache[CompiledConstraint] = Cache(MAX_CACHED_GRAMMARS)
_jobs: dict[_Key, _Job] = {}
_jobs_lock = threading.RLock()


def compile_constraint(handle: BackendHandle, spec: Spec) -> CompiledConstraint:
    """Compile `spec`, or find it in the cache. Cancelling the current compile budget ends the call."""
    key = (handle, spec)
    if compiled := _cache.find(key):
        return compiled
    budget = create_blocking_budget()
    with suppress(TimeoutError, RecursionError):
        return _cache.get(key, lambda: _compile_inline(handle, spec, budget))
    return _wait_for_job(key, budget)


def _compile_inline(handle: BackendHandle, spec: Spec, budget: GrammarBudget) -> CompiledConstraint:
    """Raises TimeoutError if the constraint needs a worker."""
    budget.raise_if_cancelled()
    backend = handle.inline_backend
    if backend is None or (handle, spec) in _jobs or not (spec.is_small() and spec.has_bounded_calls()):
        raise TimeoutError
    if spec.is_json:
        import_schema_modules()
    # llguidance calls back into Python to tokenize, and would turn a KeyboardInterrupt there into a panic.
    state, validator, result = _call_in_thread(
        lambda: limits.call_with_cpu_timeout(lambda: compile_spec(spec, backend), limits.INLINE_SECONDS)
    )
    remote = RemoteGrammar(handle.pool, generate_id(), result.serialized_grammar)
    inline_state = state if result.can_match_inline else None
    return CompiledConstraint(spec, remote, result.unenforced, inline_state, validator)


def _call_in_thread[T](function: Callable[[], T]) -> T:
    """`Future` and `Thread.start` take locks that Ctrl-C could leak; these are single calls into C."""
    outcomes: SimpleQueue[T | BaseException] = SimpleQueue()

    def run_function() -> None:
        try:
            outcomes.put(function())
        except BaseException as error:
            outcomes.put(error)

    _thread.start_new_thread(run_function, ())
    if isinstance(outcome := outcomes.get(), BaseException):
        raise outcome
    return outcome


def _wait_for_job(key: _Key, budget: GrammarBudget) -> CompiledConstraint:
    """Start the compilation of `key` in a worker, or join the one in progress."""
    outcomes: SimpleQueue[CompiledConstraint | BaseException] = SimpleQueue()

    def join_job() -> None:
        if compiled := _cache.find(key):
            outcomes.put(compiled)
        elif key in _jobs:
            _jobs[key].waiters.add(outcomes)
        else:
            job = _Job(waiters={outcomes})
            _thread.start_new_thread(_run_job, (key, job))
            _jobs[key] = job

    def leave_job() -> None:
        if (job := _jobs.get(key)) and outcomes in job.waiters:
            job.waiters.remove(outcomes)
            if not job.waiters:
                _jobs.pop(key).budget.cancel()

    try:
        call_with_lock(_jobs_lock, join_job)
        while True:
            budget.raise_if_cancelled()
            try:
                outcome = outcomes.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome
    finally:
        call_with_lock(_jobs_lock, leave_job)


def _run_job(key: _Key, job: _Job) -> None:
    outcome: CompiledConstraint | BaseException
    with _jobs_lock:  # also waits until `join_job` has registered this job
        is_first = next(iter(_jobs.values()), job) is job
    try:
        outcome = _compile_in_worker(*key, job.budget, is_first)
        _cache.put(key, outcome)
    except BaseException as error:
        outcome = error
    with _jobs_lock:
        if _jobs.get(key) is job:
            del _jobs[key]
        for waiter in job.waiters:
            waiter.put(outcome)


def _compile_in_worker(
    handle: BackendHandle, spec: Spec, budget: GrammarBudget, is_first: bool
) -> CompiledConstraint:
    grammar_id, timeout = generate_id(), limits.COMPILE_SECONDS

    def call_compile(worker: Worker) -> CompileResult:
        deadline = time.monotonic() + timeout  # starting the fork server is not charged
        return worker.call("compile", grammar_id, spec, budget=budget, cpu_timeout=timeout, deadline=deadline)

    try:
        # A burst of large constraints starts at low priority, before any of them has proved slow.
        result = handle.pool.run(call_compile, budget, is_background=not (is_first or spec.is_small()))
    except TimeoutError:
        raise GrammarError(f"The constraint took over {timeout:g} seconds to compile.") from None
    inline_state = None
    if handle.inline_backend and result.can_match_inline:
        inline_state = handle.inline_backend.deserialize(result.serialized_grammar)
    remote = RemoteGrammar(handle.pool, grammar_id, result.serialized_grammar)
    return CompiledConstraint(spec, remote, result.unenforced, inline_state, None)


def _reset_after_fork() -> None:
    global _jobs_lock
    _jobs_lock = threading.RLock()
    _jobs.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
