"""Samples tokens and computes logprobs from a step's logits."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from toolkit.engine.arrays import to_int32_array
from toolkit.engine.logits_processors import sample_with_processors
from toolkit.engine.outputs import (
    NO_BITMASK,
    NO_TARGET,
    ForwardOutput,
    GrammarOutput,
    GrammarRow,
    SchedulerOutput,
    TokenUpdate,
)
from toolkit.engine.penalties import PenaltyEntries
from toolkit.engine.sequence import NO_LOGPROBS, SAMPLING_PARAMS_DTYPE, SequenceState, TokenLogprobs
from toolkit.errors import EngineError, GrammarError, RequestError
from toolkit_kernels.arrays import Ints
from toolkit_kernels.interface import KernelBackend
from toolkit_kernels.lazy_logits import LazyLogits
from toolkit_kernels.pipelining import MAX_NUM_LOGPROBS, PipelinedSamplingMetadata, get_placeholder_id
from toolkit_kernels.sampling import PendingSamples, SamplingMetadata

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_SPLITMIX_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """The rows of one call to the sampling kernel. A sequence's rows are consecutive and in order."""

    sequences: list[SequenceState]  # for each row
    positions: Ints  # of the token that each row samples or scores
    default_bitmask_index: int
    metadata: SamplingMetadata
    reports_logprobs: NDArray[np.bool_]  # other rows' top tokens are only candidates

    def get_placeholder_ids(self) -> dict[SequenceState, int]:
        """For a batch with one row for each sequence."""
        return dict(zip(self.sequences, map(get_placeholder_id, range(len(self.sequences))), strict=True))


def select_sequences_with_unused_logits(sequences: Iterable[SequenceState]) -> list[SequenceState]:
    """Those whose next unreported token has logits in this step. A finished one has no computed tokens."""
    return [
        seq for seq in sequences if seq.num_reported_tokens <= seq.num_computed_tokens and not seq.is_paused
    ]


def build_sampling_batch(
    scheduler_output: SchedulerOutput,
    sequences: Iterable[SequenceState],
    grammar_output: GrammarOutput,
    needs_candidates: bool = False,
) -> SamplingBatch:
    """Rows for each sequence's known tokens that lack logprobs, its next token, and its draft tokens.

    With `needs_candidates`, unmasked greedy rows without logprobs also return their best tokens.
    """
    offsets, grammar_rows = scheduler_output.logits_offsets, grammar_output.rows
    default_bitmask = grammar_output.default_bitmask_index
    row_sequences: list[SequenceState] = []
    # Four values for each row, in one list because converting a list to an array is the main cost.
    values: list[int] = []
    prompt_rows: dict[int, int] = {}  # their numbers of top logprobs
    adjusted_rows: list[tuple[int, PenaltyEntries]] = []
    placeholder_ids: dict[int, int] = {}  # by row, where penalties must count such a token
    for sequence in sequences:
        offset, length = offsets[sequence] - 1, len(sequence.token_ids)
        if sequence.num_reported_tokens < length:
            for position in range(
                sequence.num_reported_tokens, min(sequence.num_computed_tokens + 1, length)
            ):
                if position < sequence.prompt_length:
                    prompt_rows[len(row_sequences)] = sequence.request.options.prompt_logprobs or 0
                row_sequences.append(sequence)
                values += (offset + position, position, sequence.token_ids[position], NO_BITMASK)
            if sequence.num_computed_tokens < length or sequence.has_final_token:
                continue
        rows, spec_token_ids = grammar_rows.get(sequence), sequence.spec_token_ids
        adjustments = sequence.logit_adjustments
        if spec_token_ids and sequence.has_placeholder:  # the row before it is in flight
            if adjustments:
                placeholder_ids[len(row_sequences)] = spec_token_ids[0]
                entries = adjustments.get_entries_after_placeholder(spec_token_ids[0])
                adjusted_rows.append((len(row_sequences), entries))
            row_sequences.append(sequence)
            bitmask_index = rows[0].bitmask_index if rows else default_bitmask
            values += (offset + length + 1, length + 1, NO_TARGET, bitmask_index)
            continue
        if rows is None:
            if not (spec_token_ids or adjustments):
                row_sequences.append(sequence)
                values += (offset + length, length, NO_TARGET, default_bitmask)
                continue
            rows = [GrammarRow(i, NO_TARGET, default_bitmask) for i in range(1 + len(spec_token_ids))]
        if adjustments and rows:
            entries_by_count = [adjustments.entries]
            if num_draft_tokens := rows[-1].num_draft_tokens:
                entries_by_count += adjustments.iter_entries_after_drafts(spec_token_ids[:num_draft_tokens])
            adjusted_rows += enumerate(
                [entries_by_count[row.num_draft_tokens] for row in rows], len(row_sequences)
            )
        for num_draft_tokens, target_token_id, bitmask_index in rows:
            position = length + num_draft_tokens
            row_sequences.append(sequence)
            values += (offset + position, position, target_token_id, bitmask_index)

    logits_indices, positions, target_token_ids, bitmask_indices = (
        to_int32_array(values).reshape(-1, 4).T.copy()
    )
    params = np.frombuffer(
        b"".join([seq.packed_sampling_params for seq in row_sequences]), SAMPLING_PARAMS_DTYPE
    )
    is_sampled, num_logprobs = target_token_ids == NO_TARGET, params["num_logprobs"].copy()
    if prompt_rows:
        num_logprobs[list(prompt_rows)] = list(prompt_rows.values())
    reports_logprobs = num_logprobs != NO_LOGPROBS
    use_processed_logprobs = params["use_processed_logprobs"] * is_sampled
    if needs_candidates:
        is_greedy = is_sampled & (params["temperature"] == 0)
        has_candidates = is_greedy & ~reports_logprobs & (bitmask_indices == default_bitmask)
        num_logprobs[has_candidates], use_processed_logprobs[has_candidates] = MAX_NUM_LOGPROBS, True
    penalty_offsets = np.zeros(len(row_sequences) + 1, np.int32)
    if adjusted_rows:
        penalty_offsets[[row + 1 for row, _ in adjusted_rows]] = [len(a.token_ids) for _, a in adjusted_rows]
        penalty_offsets.cumsum(out=penalty_offsets)
    concatenate = bytearray().join
    metadata = SamplingMetadata(
        logits_indices=logits_indices,
        target_token_ids=target_token_ids,
        temperature=params["temperature"] * is_sampled,
        top_k=params["top_k"].astype(np.int32),
        top_p=params["top_p"].copy(),
        min_p=params["min_p"].copy(),
        rng_keys=compute_rng_keys(params["seed"], (positions - 1).astype(np.uint64)),
        num_logprobs=num_logprobs,
        use_processed_logprobs=use_processed_logprobs,
        bitmask_indices=bitmask_indices,
        grammar_bitmask=grammar_output.bitmask,
        penalty_offsets=penalty_offsets,
        penalty_token_ids=np.frombuffer(concatenate([a.token_ids for _, a in adjusted_rows]), np.int32),
        repetition_penalties=np.frombuffer(
            concatenate([a.repetition_penalties for _, a in adjusted_rows]), np.float32
        ),
        logit_biases=np.frombuffer(concatenate([a.biases for _, a in adjusted_rows]), np.float32),
    )
    if placeholder_ids:
        metadata = PipelinedSamplingMetadata.from_metadata(
            metadata,
            to_int32_array([placeholder_ids.get(row, 0) for row in range(len(row_sequences))]),
            np.frombuffer(concatenate([a.next_biases for _, a in adjusted_rows]), np.float32),
        )
    return SamplingBatch(row_sequences, positions, default_bitmask, metadata, reports_logprobs)


def compute_rng_keys(seeds: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """SplitMix64's output at each position of each seed's stream, as two 32-bit words.

    Keys by position give a token the same noise when it is sampled again, or after a draft token.
    """
    x = seeds + positions * _SPLITMIX_INCREMENT
    x = (x ^ (x >> 30)) * _SPLITMIX_MULTIPLIERS[0]
    x = (x ^ (x >> 27)) * _SPLITMIX_MULTIPLIERS[1]
    return (x ^ (x >> 31)).view(np.uint32).reshape(-1, 2)


class Sampler:
    def __init__(self, kernels: KernelBackend) -> None:
        self._kernels = kernels

    def sample_tokens(self, forward_output: ForwardOutput, batch: SamplingBatch) -> "PendingTokens":
        """Launch the sampling kernel. Only logits processors make it wait for the device."""
        logits, metadata = forward_output.logits, batch.metadata
        if not batch.sequences:
            return PendingTokens(None, batch, forward_output)
        if any(sequence.has_logits_processors for sequence in batch.sequences):
            output, errors = sample_with_processors(
                self._kernels, forward_output.get_logits(), metadata, batch.sequences
            )
            return PendingTokens(output, batch, forward_output, errors)
        if isinstance(logits, LazyLogits):
            return PendingTokens(logits.sample(metadata), batch, forward_output)
        sampler = forward_output.pipeline or self._kernels
        return PendingTokens(sampler.sample(logits, metadata), batch, forward_output)


@dataclass(slots=True)
class PendingTokens:
    _samples: PendingSamples | None
    _batch: SamplingBatch
    _forward_output: ForwardOutput
    _errors: Mapping[int, Exception] = field(default_factory=dict)  # by row

    def result(self, has_logits: bool = True) -> list[TokenUpdate]:
        """Wait for the device, and return an update for each row.

        `has_logits` is False once a later forward pass has been launched.
        """
        if self._samples is None:
            return []
        output = self._samples = self._samples.result()  # so that `get_candidates` does not wait again
        batch = self._batch
        updates = [
            TokenUpdate(sequence, position, [token_id], (), position > len(sequence.token_ids))
            for sequence, position, token_id in zip(
                batch.sequences, batch.positions.tolist(), output.token_ids.tolist(), strict=True
            )
        ]
        for row in (output.token_ids < 0).nonzero()[0].tolist():
            updates[row].error = self._diagnose_empty_distribution(row, has_logits)
        for row, error in self._errors.items():
            updates[row].error = error
        for row in batch.reports_logprobs.nonzero()[0].tolist():
            count = batch.metadata.num_logprobs[row]
            pairs = zip(
                output.top_token_ids[row, :count].tolist(), output.top_logprobs[row].tolist(), strict=False
            )
            top_logprobs = [pair for pair in pairs if pair[0] >= 0]
            updates[row].logprobs = [TokenLogprobs(float(output.logprobs[row]), top_logprobs)]
            if on_logits := batch.sequences[row].request.on_logits:
                on_logits(self._forward_output.get_logits()[batch.metadata.logits_indices[row]])
        return updates

    def get_candidates(self, sequence: SequenceState) -> list[int]:
        """The best tokens after the sampled one, in order, if the sequence's first row has them."""
        row = self._batch.sequences.index(sequence)
        if self._samples is None or self._batch.reports_logprobs[row]:
            return []
        token_ids = self._samples.result().top_token_ids[
            row, 1 : max(self._batch.metadata.num_logprobs[row], 0)
        ]
        return token_ids[token_ids >= 0].tolist()

    def _diagnose_empty_distribution(self, row: int, has_logits: bool) -> Exception:
        metadata, sequence = self._batch.metadata, self._batch.sequences[row]
        options = sequence.request.options
        if has_logits:
            is_finite = bool(self._forward_output.get_logits()[metadata.logits_indices[row]].isfinite().all())
        else:  # no bitmask is empty, so finite logits leave a token unless an option bans some
            is_finite = bool(options.min_tokens or options.filters_logits)
        is_masked = metadata.bitmask_indices[row] > self._batch.default_bitmask_index
        if is_finite and is_masked and sequence.request.output_grammar:
            return GrammarError("No token of this vocabulary can continue the output under its constraint.")
        if is_finite and options.filters_logits:
            return RequestError(
                "allowed_token_ids, bad_words, logits_processors and min_tokens together exclude every token."
            )
        return EngineError(
            "The model's logits are not finite: its weights are corrupt or overflow this dtype."
        )
