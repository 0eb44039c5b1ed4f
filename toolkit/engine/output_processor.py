"""Turns the scheduler's outputs into chunks for the callers, and finds stop strings."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from toolkit.engine.detokenizer import SequenceDetokenizer
from toolkit.engine.outputs import SequenceOutput
from toolkit.engine.request_handle import RequestHandle
from toolkit.engine.sequence import SequenceState
from toolkit.errors import to_tokenglass_error
from toolkit.output.records import Chunk


@dataclass(slots=True)
class ProcessedOutputs:
    chunks: list[tuple[RequestHandle, Chunk]] = field(default_factory=list)
    # Their final chunks are built later, as validation must not block the engine's thread. `EngineCore`
    # frees these sequences, which is how a stop string reaches the scheduler.
    finished: list[tuple[RequestHandle, SequenceDetokenizer]] = field(default_factory=list)


class OutputProcessor:
    def __init__(self) -> None:
        self._detokenizers: dict[SequenceState, tuple[RequestHandle, SequenceDetokenizer]] = {}

    def add_request(self, handle: RequestHandle) -> None:
        for detokenizer in handle.unfinished_detokenizers:
            self._detokenizers[detokenizer.sequence] = handle, detokenizer

    def remove_sequence(self, sequence: SequenceState) -> None:
        self._detokenizers.pop(sequence, None)

    def process_outputs(self, outputs: Iterable[SequenceOutput]) -> ProcessedOutputs:
        """Ignores outputs after a stop string, and those of forks, which have no caller."""
        processed = ProcessedOutputs()
        for output in outputs:
            if (entry := self._detokenizers.get(output.sequence)) is None:
                continue
            handle, detokenizer = entry
            try:
                detokenizer.push_output(output)
            except Exception as error:
                detokenizer.is_finished, detokenizer.error = True, to_tokenglass_error(error)
            # Text that is forced at the start waits for computed tokens, so that time to first token
            # includes prefill.
            if detokenizer.pending_chunks and (
                output.sequence.num_computed_tokens or detokenizer.is_finished
            ):
                for chunk in detokenizer.pending_chunks:
                    processed.chunks.append((handle, chunk))
                detokenizer.pending_chunks.clear()
            if detokenizer.is_finished:
                processed.finished.append(self._detokenizers.pop(output.sequence))
        return processed
