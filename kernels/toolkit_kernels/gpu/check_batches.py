"""The batches of the start-up check: prefill, draft and decode tokens, in consecutive steps."""

import numpy as np

from toolkit_kernels.gpu.cuda_graph import get_capture_sizes
from toolkit_kernels.interface import BLOCK_SIZE, BatchLimits, ForwardBatch
from toolkit_kernels.recurrent import RecurrentTask

STEP_SIZES = (2048, 512, 64, 16, 1)  # upper bounds; the first reaches the largest tiles
SHORT_QUERY_LENGTHS = (1, 3)  # of the sequences beside the long one, in each step
MAX_TOKEN_ID = 10_000  # the end of a vocabulary is often untrained


def build_check_batches(
    limits: BatchLimits, num_blocks: int, num_state_slots: int, vocab_size: int
) -> list[ForwardBatch]:
    """Their token counts are capture sizes. They use the first blocks of each KV cache group."""
    max_num_seqs = min(limits.max_num_seqs, limits.max_num_logits, num_blocks, num_state_slots)
    short_lengths = SHORT_QUERY_LENGTHS[: max_num_seqs - 1]
    # Each short sequence has one block. The long one is first, and has the remaining blocks.
    table_width = min(limits.max_blocks_per_seq, num_blocks - len(short_lengths), sum(STEP_SIZES) // 16 + 1)
    block_table = np.zeros((1 + len(short_lengths), table_width), np.int32)
    block_table[0] = len(short_lengths) + np.arange(table_width)[::-1]
    block_table[1:, 0] = np.arange(len(short_lengths))

    rng, sizes = np.random.default_rng(0), get_capture_sizes(limits.max_num_batched_tokens)
    batches, num_computed = [], np.zeros(len(block_table), np.int32)
    for max_size in STEP_SIZES:
        num_free_slots = table_width * BLOCK_SIZE - num_computed[0]
        size = max(size for size in sizes if size <= min(max_size, num_free_slots // 2))
        other_lengths = short_lengths if size > sum(short_lengths) else ()
        lengths = np.array([size - sum(other_lengths), *other_lengths], np.int32)
        num_seqs = len(lengths)
        query_start_loc = np.cumsum([0, *lengths], dtype=np.int32)
        seq_indices = np.arange(num_seqs).repeat(lengths)
        positions = (
            np.arange(size, dtype=np.int32) + (num_computed[:num_seqs] - query_start_loc[:-1])[seq_indices]
        )
        slots = block_table[seq_indices, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        tasks = [
            RecurrentTask(length, int(query_start_loc[index]), start, index, start, start + length)
            for index, (length, start) in enumerate(zip(lengths, num_computed.tolist(), strict=False))
        ]
        batches.append(
            ForwardBatch(
                input_ids=rng.integers(min(vocab_size, MAX_TOKEN_ID), size=size, dtype=np.int32),
                positions=positions,
                slot_mapping=np.stack([slots] * limits.num_kv_cache_groups),
                query_start_loc=query_start_loc,
                block_tables=np.stack([block_table[:num_seqs]] * limits.num_kv_cache_groups),
                logits_indices=query_start_loc[1:] - 1,
                recurrent_tasks=np.array(tasks, np.int32) if limits.has_recurrent_state else None,
            )
        )
        num_computed[:num_seqs] += lengths
    return batches
