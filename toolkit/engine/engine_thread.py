"""The engine's thread. Only it runs the core, so Ctrl-C or a slow reader cannot corrupt a step."""

import os
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from toolkit.engine.core import EngineCore
from toolkit.engine.detokenizer import SequenceDetokenizer
from toolkit.engine.output_processor import ProcessedOutputs
from toolkit.engine.request import Request
from toolkit.engine.request_handle import OutputCallback, RequestHandle
from toolkit.engine.serial_executor import SerialExecutor, create_thread_pool
from toolkit.errors import EngineError, GrammarError, TokenglassError, log_failure, to_tokenglass_error
from toolkit.output.records import Chunk


class EngineThread:
    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self.failure: BaseException | None = None
        self.active_requests: set[RequestHandle] = set()
        self._command_queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends the thread
        self._shutdown_error: EngineError | None = None
        self._thread_pool = create_thread_pool()
        # An empty command wakes the thread if it is idle.
        core.structured_output.on_worker_result = partial(self._command_queue.put, lambda: None)
        self._thread = threading.Thread(target=self._run, name="tokenglass-engine", daemon=True)
        self._thread.start()
        self._process_id = os.getpid()

    @property
    def is_closed(self) -> bool:
        return self._shutdown_error is not None

    def create_handle(self, request: Request, on_output: OutputCallback, is_streamed: bool) -> RequestHandle:
        """Separate from `submit`, so that the caller can cancel the request from the moment it is queued."""
        return RequestHandle(
            request,
            on_output,
            is_streamed,
            on_cancel=lambda handle: self._command_queue.put(partial(self._abort_request, handle)),
            executor=SerialExecutor(self._thread_pool),
        )

    def submit(self, handle: RequestHandle) -> None:
        """Takes no lock, because KeyboardInterrupt in the caller's thread could leave it held."""
        if os.getpid() != self._process_id:
            raise EngineError("An engine cannot be used after a fork.")
        # `_run` sets `_shutdown_error` and then reads `active_requests`. This is the opposite order, so at
        # least one thread sees the other's write.
        self.active_requests.add(handle)
        if self._shutdown_error is None:
            self._command_queue.put(partial(self._add_request, handle))
        elif self._claim_request(handle):
            raise EngineError(str(self._shutdown_error))

    def close(self) -> None:
        self._command_queue.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        shutdown_error = EngineError("The engine is closed.")
        try:
            self._run_busy_loop()
        except BaseException as error:
            log_failure("The engine's thread crashed", error)
            self.failure = error
            shutdown_error = EngineError(f"The engine's thread crashed with {type(error).__name__}: {error}")
        self._shutdown_error = shutdown_error
        self._thread_pool.shutdown(wait=False)
        for handle in self.active_requests.copy():
            if self._claim_request(handle):
                self._send(handle, shutdown_error)
                handle.grammar_budget.cancel()
        self._core.model_runner.unload()
        self._core.proposer.unload()

    def _run_busy_loop(self) -> None:
        core, is_idle = self._core, True
        while self._run_commands(block=is_idle):
            if outputs := core.collect_grammar_results():
                self._deliver_outputs(outputs)
            is_idle = True
            if core.has_work:
                if outputs := core.step():
                    self._deliver_outputs(outputs)
                    is_idle = False
                core.on_phase("idle")
            del outputs  # an idle engine must not keep finished requests alive

    def _run_commands(self, block: bool) -> bool:
        """Run the commands of other threads, first waiting for one if `block`. False means shut down."""
        while block or not self._command_queue.empty():
            if (command := self._command_queue.get()) is None:
                return False
            command()
            block = False
        return True

    def _claim_request(self, handle: RequestHandle) -> bool:
        """True for exactly one thread, which sends the request's last chunk or the shutdown error."""
        try:
            self.active_requests.remove(handle)
        except KeyError:
            return False
        return True

    def _add_request(self, handle: RequestHandle) -> None:
        if handle.unfinished_detokenizers and not handle.is_cancelled:
            self._deliver_outputs(self._core.add_request(handle))

    def _abort_request(self, handle: RequestHandle) -> None:
        self._core.abort_request(handle)
        self.active_requests.discard(handle)

    def _deliver_outputs(self, outputs: ProcessedOutputs) -> None:
        for handle, chunk in outputs.chunks:
            self._send(handle, chunk)
        for handle, detokenizer in outputs.finished:
            if detokenizer.error and not isinstance(detokenizer.error, GrammarError):
                self._send(handle, detokenizer.error)
            elif handle.request.output_grammar:
                # The user's schema decides how long validation takes, so other requests must not wait for it.
                handle.executor.submit(partial(self._send_final_chunk, handle, detokenizer))
            else:
                self._send_final_chunk(handle, detokenizer)

    def _send_final_chunk(self, handle: RequestHandle, detokenizer: SequenceDetokenizer) -> None:
        if handle.is_cancelled:
            return
        try:
            chunk = detokenizer.build_final_chunk(handle.grammar_budget)
        except Exception as error:
            self._send(handle, to_tokenglass_error(error))
            return
        handle.num_final_chunks += 1
        if handle.num_final_chunks < len(handle.sequences) or self._claim_request(handle):
            self._send(handle, chunk)

    def _send(self, handle: RequestHandle, item: Chunk | TokenglassError) -> None:
        if handle.is_cancelled:
            return
        if isinstance(item, TokenglassError):
            handle.cancel()
        try:
            handle.on_output(item)
        except BaseException as error:  # asyncio.CancelledError too, which would end the engine's thread
            log_failure("A request was cancelled because its output callback raised", error)
            handle.cancel()
