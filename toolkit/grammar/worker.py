"""The main module of a fork server and of the grammar workers that it forks. See `worker_pool.py`."""

import gc
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from toolkit.errors import EngineError, GrammarError, TokenglassError
from toolkit.grammar.backend import Backend, create_backend
from toolkit.grammar.cache import Cache
from toolkit.grammar.grammar_state import GrammarState, accept_tokens
from toolkit.grammar.limits import truncate_message
from toolkit.grammar.protocol import CacheMissError, CompileResult, Detail, MessageKind, Snapshot
from toolkit.grammar.specs import (
    Spec,
    TextValidator,
    compile_spec,
    deserialize_grammar,
    import_schema_modules,
)
from toolkit.grammar.vocabulary import Vocabulary

# The libraries recurse once for each rule, and an overflow ends the process. Untouched stack costs no memory.
_STACK_BYTES = 128 << 20
_IDLE_TIMEOUT_SECONDS = 60
_MAX_BACKENDS = 8
_MAX_GRAMMARS = 32
_MAX_STATES = 2048


class Service:
    """The methods that the parent calls. Grammars and states are cached under ids that the parent assigns."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._initial_states: Cache[GrammarState] = Cache(_MAX_GRAMMARS)
        self._validators: Cache[TextValidator] = Cache(_MAX_GRAMMARS)
        self._states: Cache[tuple[GrammarState, int]] = Cache(_MAX_STATES)  # each with its token count

    def compile(self, grammar_id: int, spec: Spec) -> CompileResult:
        initial_state, validator, result = compile_spec(spec, self._backend)
        self._initial_states.put(grammar_id, initial_state)
        if validator:
            self._validators.put(grammar_id, validator)
        return result

    def load_grammar(self, grammar_id: int, serialized_grammar: Any) -> None:
        self._initial_states.put(grammar_id, deserialize_grammar(serialized_grammar, self._backend))

    def load_state(self, grammar_id: int, state_id: int, tokens: Sequence[int]) -> None:
        state = _find(self._initial_states, grammar_id).copy()
        self._states.put(state_id, (_replay_tokens(state, tokens), len(tokens)))

    def load_validator(self, grammar_id: int, spec: Spec) -> None:
        self._validators.put(grammar_id, spec.create_validator())

    def update_state(
        self,
        state_id: int,
        base_id: int,
        num_base_tokens: int,
        allowed_tokens: Sequence[int],
        new_tokens: Sequence[int],
        detail: Detail,
    ) -> tuple[int, Snapshot]:
        """Derive a state from its base: accept `allowed_tokens`, then `new_tokens` up to the first rejection.

        Returns the number of `new_tokens` accepted. With no base tokens, `base_id` is the grammar's id.
        """
        if num_base_tokens:
            state, num_tokens = _find(self._states, base_id)
        else:
            state, num_tokens = _find(self._initial_states, base_id), 0
        if num_tokens != num_base_tokens:
            raise CacheMissError
        self._states.remove(state_id)  # an exception below leaves the state undefined
        state = _replay_tokens(state if base_id == state_id else state.copy(), allowed_tokens)
        num_accepted = 0
        while num_accepted < len(new_tokens) and (next_state := state.accept_token(new_tokens[num_accepted])):
            state, num_accepted = next_state, num_accepted + 1
        snapshot = _take_snapshot(state, detail)
        self._states.put(state_id, (state, num_tokens + len(allowed_tokens) + num_accepted))
        return num_accepted, snapshot

    def validate(self, grammar_id: int, text: str, tool_name: str | None) -> None:
        _find(self._validators, grammar_id)(text, tool_name)

    def is_complete_match(self, grammar_id: int, tokens: Sequence[int]) -> bool:
        state = accept_tokens(_find(self._initial_states, grammar_id).copy(), tokens)
        return state is not None and state.is_accepting()


def _find[T](cache: Cache[T], key: int) -> T:
    if (value := cache.find(key)) is None:
        raise CacheMissError
    return value


def _replay_tokens(state: GrammarState, tokens: Sequence[int]) -> GrammarState:
    if (next_state := accept_tokens(state, tokens)) is None:
        raise GrammarError("The grammar backend rejected a token that its bitmask allowed.")
    return next_state


def _take_snapshot(state: GrammarState, detail: Detail) -> Snapshot:
    if detail == Detail.IS_ACCEPTING:
        return Snapshot(detail, state.is_accepting())
    forced_tokens = tuple(state.get_forced_tokens()) if detail == Detail.FORCED_TOKENS else ()
    mask_bytes = state.compute_bitmask().tobytes()
    return Snapshot(detail, state.is_accepting(), state.is_terminated(), mask_bytes, forced_tokens)


def _convert_error(error: Exception) -> Exception:
    """An exception that can be pickled."""
    if isinstance(error, TokenglassError | CacheMissError):
        return error
    if isinstance(error, RecursionError):
        return GrammarError("The constraint is nested too deeply to compile.")
    return EngineError(f"The grammar worker failed with {type(error).__name__}: {truncate_message(error)}.")


class Server:
    """Forks a worker for each socket that the parent sends."""

    def __init__(self, backend_name: str) -> None:
        self._backend_name = backend_name
        self._backends: Cache[Backend] = Cache(_MAX_BACKENDS)  # by pool id

    def serve(self, control_socket: socket.socket) -> None:
        control_socket.setblocking(True)
        while descriptors := socket.recv_fds(control_socket, 1, 1)[1]:
            with Connection(descriptors[0]) as self._connection, suppress(EOFError, ConnectionError):
                try:
                    self._fork_worker(self._backends.get(self._connection.recv(), self._create_backend))
                except Exception as error:
                    self._connection.send((MessageKind.STARTUP_ERROR, _convert_error(error)))

    def _create_backend(self) -> Backend:
        import_schema_modules()
        table = self._ask_parent(MessageKind.GET_TABLE, None)
        vocabulary = Vocabulary(table, lambda text: self._ask_parent(MessageKind.ENCODE, text))
        return create_backend(self._backend_name, vocabulary)

    def _ask_parent(self, kind: MessageKind, payload: Any) -> Any:
        self._connection.send((kind, payload))
        return self._connection.recv()

    def _fork_worker(self, backend: Backend) -> None:
        if os.fork() == 0:
            try:
                gc.freeze()  # a collection would write to, and so copy, every inherited page
                os.close(sys.stdin.fileno())
                self._serve_calls(Service(backend))
            finally:
                os._exit(0)

    def _serve_calls(self, service: Service) -> None:
        self._connection.send((MessageKind.RESULT, os.getpid()))
        while select.select([self._connection], [], [], _IDLE_TIMEOUT_SECONDS)[0]:
            method, args = self._connection.recv()
            start = time.process_time()
            try:
                kind, result = MessageKind.RESULT, getattr(service, method)(*args)
            except Exception as error:
                kind, result = MessageKind.ERROR, _convert_error(error)
            end = time.process_time()
            self._connection.send((kind, (result, end - start, end)))


def main(backend_name: str, parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the workers
    threading.stack_size(_STACK_BYTES)  # a worker runs on the stack of the thread that forked it
    control_socket = socket.socket(fileno=sys.stdin.fileno())
    thread = threading.Thread(target=Server(backend_name).serve, args=[control_socket], daemon=True)
    thread.start()
    # The parent's exit closes the socket, unless a process that it forked holds a copy.
    while thread.is_alive() and os.getppid() == parent_pid:
        thread.join(1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
