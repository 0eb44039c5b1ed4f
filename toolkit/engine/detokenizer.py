"""One sequence's reported tokens as chunks of text, reasoning and tool calls."""

from toolkit.engine.outputs import SequenceOutput
from toolkit.engine.sequence import SequenceState
from toolkit.errors import GrammarError, TokenglassError
from toolkit.grammar.budget import GrammarBudget
from toolkit.output.records import Chunk, FinishReason, join_chunks

# Tokens that nothing waits for are detokenized in batches, which costs less than one call in every step.
MAX_DEFERRED_TOKENS = 32


class SequenceDetokenizer:
    def __init__(self, sequence: SequenceState, is_streamed: bool) -> None:
        request = self._request = sequence.request
        options = request.options
        self.sequence, self._is_streamed = sequence, is_streamed
        self.pending_chunks: list[Chunk] = []
        self._num_detokenized_tokens = 0
        self.is_finished = False
        self.error: TokenglassError | None = None
        self._finish_reason: FinishReason | None = None
        self._stream = request.create_reply_stream()
        self._describe_token, self._table = request.seams.describe_token, request.table
        self._deferred_token_ids: list[int] = []
        self._may_defer = (
            not (is_streamed or options.stop) and options.logprobs is options.prompt_logprobs is None
        )
        self._chunks: list[Chunk] = []  # kept only for validation
        self._prompt_tokens = None
        if options.prompt_logprobs is not None:
            self._prompt_tokens = [self._describe_token(self._table, request.prompt_ids[0], None, ())]

    @property
    def num_output_tokens(self) -> int:
        return self._num_detokenized_tokens + len(self._deferred_token_ids)

    def push_output(self, output: SequenceOutput) -> None:
        """Detokenize up to the end of `output`, or up to a stop string."""
        token_ids, position = output.token_ids, output.position
        if self._may_defer:
            self._deferred_token_ids += token_ids
            if len(self._deferred_token_ids) < MAX_DEFERRED_TOKENS and not (
                output.finish_reason or output.error
            ):
                return
            position += len(token_ids) - len(self._deferred_token_ids)
            token_ids, self._deferred_token_ids = self._deferred_token_ids, []
        sequence, stream = self.sequence, self._stream
        describe_token, logprobs = self._describe_token, output.logprobs
        for token_id in token_ids:
            if logprobs is None:
                token = describe_token(self._table, token_id, None, ())
            elif position in logprobs:
                token = describe_token(self._table, token_id, *logprobs[position])
            elif sequence.use_processed_logprobs:  # a forced token is the whole processed distribution
                token = describe_token(self._table, token_id, 0.0, [(token_id, 0.0)][: sequence.num_logprobs])
            else:
                token = describe_token(self._table, token_id, None, ())
            if position < sequence.prompt_length:
                assert self._prompt_tokens is not None
                self._prompt_tokens.append(token)
            else:
                token.forced = position in sequence.forced_positions
                self._num_detokenized_tokens += 1
                stream.push(token)
                if stream.stopped is not None:
                    self.is_finished = True
                    return
            position += 1
        if output.finish_reason or output.error:
            self.is_finished, self._finish_reason, self.error = True, output.finish_reason, output.error
        elif self._is_streamed and (chunk := stream.take()):
            # One chunk for each output and not for each step, so that drafts do not move chunk boundaries.
            self.pending_chunks.append(self._label_chunk(chunk))

    def build_final_chunk(self, budget: GrammarBudget) -> Chunk:
        """The rest of the output and its finish reason. Validates an output that its grammar ended."""
        request = self._request
        chunk = self._label_chunk(self._stream.finish())
        chunk.finish_reason = self._finish_reason
        if self.error:
            chunk.finish_reason, chunk.error = "invalid", str(self.error)
        elif self._stream.stopped is not None:
            chunk.finish_reason, chunk.stop_reason = "stop", self._stream.stopped
        elif self._finish_reason == "stop":
            last_token_id = self.sequence.token_ids[-1]
            chunk.stop_reason = last_token_id if last_token_id in request.options.stop_token_ids else None
            if request.output_grammar:
                reply = join_chunks(self._chunks)
                calls = [(call.name, call.arguments) for call in reply.tool_calls]
                try:
                    chunk.parsed = request.output_grammar.parse(reply.text, calls, budget)
                    chunk.finish_reason = "tool_calls" if calls else "stop"
                except GrammarError as error:
                    chunk.finish_reason, chunk.error = "invalid", str(error)
        return chunk

    def _label_chunk(self, chunk: Chunk) -> Chunk:
        chunk.index = self.sequence.index
        chunk.prompt_tokens, self._prompt_tokens = self._prompt_tokens, None
        if self._request.output_grammar:
            self._chunks.append(chunk)
        return chunk
