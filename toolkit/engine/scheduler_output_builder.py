"""The scheduler's last stage: turns its decisions into the arrays of a `SchedulerOutput`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from toolkit.engine.arrays import to_int32_array
from toolkit.engine.kv_cache_manager import KVCacheManager
from toolkit.engine.outputs import SchedulerOutput
from toolkit.engine.sequence import SequenceState


def build_scheduler_output(
    end_positions: Mapping[SequenceState, int], kv_cache_manager: KVCacheManager, **flags: Any
) -> SchedulerOutput:
    """Advances each sequence's `num_computed_tokens` to its end position. Its draft tokens follow that."""
    input_ids: list[int] = []
    logits_indices: list[int] = []
    num_computed_tokens, num_scheduled_tokens, logits_offsets = [], [], {}
    for sequence, end in end_positions.items():
        start, first_logits_position = sequence.num_computed_tokens, sequence.num_reported_tokens - 1
        sequence.num_computed_tokens = end
        num_computed_tokens.append(start)
        if start == end:  # only a placeholder
            first_logits_position = start
        logits_offsets[sequence] = len(logits_indices) - first_logits_position
        if start == end or (start == first_logits_position == end - 1 and not sequence.spec_token_ids):
            logits_indices.append(len(input_ids))
            input_ids.append(sequence.token_ids[start] if start < end else sequence.spec_token_ids[0])
            num_scheduled_tokens.append(1)
            continue
        first_logits_index = len(input_ids) + first_logits_position - start
        input_ids += sequence.token_ids[start:end]
        input_ids += sequence.spec_token_ids
        num_scheduled_tokens.append(end + len(sequence.spec_token_ids) - start)
        logits_indices += range(first_logits_index, len(input_ids))
    return pack_scheduler_output(
        tuple(end_positions),
        num_computed_tokens,
        num_scheduled_tokens,
        kv_cache_manager,
        input_ids=to_int32_array(input_ids),
        logits_indices=to_int32_array(logits_indices),
        logits_offsets=logits_offsets,
        **flags,
    )


def pack_scheduler_output(
    sequences: tuple[SequenceState, ...],
    starts: list[int],
    token_counts: list[int],
    kv_cache_manager: KVCacheManager,
    **fields: Any,
) -> SchedulerOutput:
    """Adds the block tables and the pending copies of `kv_cache_manager` to `fields`."""
    num_groups = kv_cache_manager.num_groups
    tables = [seq.block_tables[group].tobytes() for group in range(num_groups) for seq in sequences]
    width = max(map(len, tables))
    padded_tables = b"".join([table.ljust(width, b"\0") for table in tables])
    return SchedulerOutput(
        sequences=sequences,
        num_computed_tokens=to_int32_array(starts),
        num_scheduled_tokens=to_int32_array(token_counts),
        block_tables=np.frombuffer(padded_tables, np.int32).reshape(num_groups, len(sequences), -1),
        blocks_to_copy=kv_cache_manager.take_blocks_to_copy(),
        recurrent_step=kv_cache_manager.plan_recurrent_step(sequences, starts, token_counts),
        **fields,
    )
