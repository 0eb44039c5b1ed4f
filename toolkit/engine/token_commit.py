"""The scheduler's update of one sequence: appends tokens, and selects those that are ready to be reported."""

from toolkit.engine.outputs import SequenceOutput, TokenUpdate
from toolkit.engine.sequence import NO_LOGPROBS


def commit_tokens(update: TokenUpdate) -> SequenceOutput:
    """The output has a `finish_reason` once the sequence's final token is reported."""
    sequence, position = update.sequence, update.position
    if position == len(sequence.token_ids):
        for token_id in update.token_ids:
            sequence.append_token(token_id)
    if update.forced_positions:
        sequence.forced_positions.update(update.forced_positions)
    if update.is_grammar_finished and sequence.logit_adjustments:
        sequence.logit_adjustments.allow_stop_ids()
    if update.logprobs or sequence.num_logprobs != NO_LOGPROBS or sequence.num_reported_tokens != position:
        output = _report_tokens_with_logprobs(update)
    else:
        output = SequenceOutput(sequence, position, update.token_ids)
        sequence.num_reported_tokens = len(sequence.token_ids)
    if sequence.has_final_token and sequence.num_reported_tokens == len(sequence.token_ids):
        has_output = len(sequence.token_ids) > sequence.prompt_length
        has_stop_id = has_output and sequence.token_ids[-1] in sequence.request.stop_ids
        output.finish_reason = "stop" if has_stop_id else "length"
    return output


def _report_tokens_with_logprobs(update: TokenUpdate) -> SequenceOutput:
    """Report the unreported tokens up to the first that still lacks its raw logprobs."""
    sequence, logprobs = update.sequence, {}
    sequence.unreported_logprobs.update(enumerate(update.logprobs, update.position))
    outputs_need_logits = sequence.num_logprobs != NO_LOGPROBS and not sequence.use_processed_logprobs
    start = stop = sequence.num_reported_tokens
    while stop < len(sequence.token_ids):
        if stop in sequence.unreported_logprobs:
            logprobs[stop] = sequence.unreported_logprobs.pop(stop)
        elif outputs_need_logits or stop < sequence.prompt_length:
            break
        stop += 1
    sequence.num_reported_tokens = stop
    return SequenceOutput(sequence, start, sequence.token_ids[start:stop], logprobs)
