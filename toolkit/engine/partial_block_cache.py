"""Prefix cache hits that end inside a block. The reader copies the block, and overwrites the rest of it."""

from collections import defaultdict
from collections.abc import Sequence

from toolkit.engine.block_hashing import get_block_hash, list_partial_block_keys, pack_block_tokens
from toolkit.engine.block_pool import BlockPool
from toolkit.engine.partial_block_index import count_common_tokens
from toolkit.engine.sequence import SequenceState
from toolkit_kernels.interface import BLOCK_SIZE


class PartialBlockCache:
    """Blocks are copied before the forward pass, so a block becomes a source only after its own step."""

    def __init__(self, pools: Sequence[BlockPool]) -> None:
        self._pools = pools
        # Of the step that is being scheduled, by parent key: the tokens, and the block in each pool.
        self._scheduled: defaultdict[bytes, list[tuple[bytes, dict[BlockPool, int]]]] = defaultdict(list)

    def add_block(self, sequence: SequenceState, index: int, end: int, is_computed: bool) -> None:
        """Offer the tokens of a sequence's block `index` before position `end`."""
        block_ids = {
            pool: sequence.block_tables[group][index]
            for group, pool in enumerate(self._pools)
            if index >= sequence.num_freed_blocks[group]
        }
        for parent_key, tokens in list_partial_block_keys(sequence, index, end):
            if is_computed:
                _index_blocks(parent_key, tokens, block_ids)
            else:
                self._scheduled[parent_key].append((tokens, block_ids))

    def commit_scheduled_blocks(self) -> None:
        for parent_key, entries in self._scheduled.items():
            for tokens, block_ids in entries:
                _index_blocks(parent_key, tokens, block_ids)
        self._scheduled.clear()

    def discard_scheduled_blocks(self) -> None:
        self._scheduled.clear()

    def find_blocks(self, sequence: SequenceState, index: int, end: int) -> tuple[int, list[int]]:
        """How many tokens of block `index` before position `end` every pool has, and each pool's block."""
        end = min(end, (index + 1) * BLOCK_SIZE - 1)
        queries = [(key, tokens, False) for key, tokens in list_partial_block_keys(sequence, index, end)]
        # An earlier turn must match up to its last token. Otherwise a client that knows only its response
        # could guess its reasoning, or its other choices, token by token.
        parent_hash, tokens = get_block_hash(sequence, index - 1), pack_block_tokens(sequence, index, end)
        queries += [
            (salt + parent_hash, tokens, True) for salt in sequence.request.cache_scope.inherited_salts
        ]
        hits = [max(pool.partial_blocks.find_block(*query) for query in queries) for pool in self._pools]
        token_count = min(count for count, _ in hits)
        return token_count, [block_id for _, block_id in hits] if token_count else []

    def count_scheduled_tokens(self, sequence: SequenceState, index: int, end: int) -> int:
        """The count that `find_blocks` would find among the blocks that this step computes."""
        end = min(end, (index + 1) * BLOCK_SIZE - 1)
        counts = (
            count_common_tokens(tokens, scheduled_tokens)
            for parent_key, tokens in list_partial_block_keys(sequence, index, end)
            for scheduled_tokens, _ in self._scheduled.get(parent_key, ())
        )
        return max(counts, default=0)


def _index_blocks(parent_key: bytes, tokens: bytes, block_ids: dict[BlockPool, int]) -> None:
    for pool, block_id in block_ids.items():
        pool.partial_blocks.add_block(parent_key, tokens, block_id)
