"""A submitted request: its sequences, its output callback, and its cancellation."""

from collections.abc import Callable

from toolkit.engine.detokenizer import SequenceDetokenizer
from toolkit.engine.request import Request
from toolkit.engine.sequence import SequenceState
from toolkit.engine.serial_executor import SerialExecutor
from toolkit.errors import TokenglassError
from toolkit.grammar.budget import GrammarBudget
from toolkit.output.records import Chunk

OutputCallback = Callable[[Chunk | TokenglassError], None]


class RequestHandle:
    """A submitted request, as returned by `Engine.submit`.

    It is created on the caller's thread, so that copying a long prompt `n` times delays no step.
    """

    def __init__(
        self,
        request: Request,
        on_output: OutputCallback,
        is_streamed: bool,
        on_cancel: Callable[["RequestHandle"], None],
        executor: SerialExecutor,
    ) -> None:
        self.request, self.on_output, self._on_cancel, self.executor = request, on_output, on_cancel, executor
        self.is_cancelled = False
        self._dependents: list[RequestHandle] = []
        self.num_final_chunks = 0  # that have been built
        self.grammar_budget = GrammarBudget(request.options.n)
        self.sequences = [SequenceState(request, index) for index in range(request.options.n)]
        self.unfinished_detokenizers = [
            SequenceDetokenizer(sequence, is_streamed) for sequence in self.sequences
        ]

    def cancel(self) -> None:
        """Abort the request before the next step. Safe from any thread, and after the request has ended."""
        if not self.is_cancelled:
            self._on_cancel(self)
            self.is_cancelled = True  # last, so that a call interrupted by Ctrl-C can be repeated
        for dependent in self._dependents:
            dependent.cancel()

    def add_dependent(self, handle: "RequestHandle") -> None:
        """Cancel `handle` together with this request."""
        self._dependents.append(handle)
        if self.is_cancelled:
            handle.cancel()
