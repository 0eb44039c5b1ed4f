"""The prefix cache's keys. Each covers all earlier tokens, and starts with a salt of the request's scope."""

from array import array
from hashlib import sha256

from toolkit.engine.sequence import SequenceState
from toolkit_kernels.interface import BLOCK_SIZE


def pack_block_tokens(sequence: SequenceState, index: int, end: int) -> bytes:
    """The token ids of block `index` before position `end`, as int32."""
    start = index * BLOCK_SIZE
    return array("i", sequence.token_ids[start : min(end, start + BLOCK_SIZE)]).tobytes()


def get_block_hash(sequence: SequenceState, index: int) -> bytes:
    """Of a full block, unsalted; empty for index -1. SHA-256 rules out collisions."""
    hashes = sequence.block_hashes
    while index >= (count := len(hashes)):
        tokens = pack_block_tokens(sequence, count, (count + 1) * BLOCK_SIZE)
        hashes.append(sha256(get_block_hash(sequence, count - 1) + tokens).digest())
    return hashes[index] if index >= 0 else b""


def get_write_key(sequence: SequenceState, position: int) -> bytes:
    """The salted hash under which a sequence caches the block that ends at `position`."""
    salt = sequence.request.cache_scope.get_write_salt(position)
    return salt + get_block_hash(sequence, position // BLOCK_SIZE - 1)


def get_fork_key(sequence: SequenceState) -> bytes:
    """The salted hash of the first `fork_length` tokens, distinct from that of any block."""
    index = (sequence.fork_length - 1) // BLOCK_SIZE
    tokens = pack_block_tokens(sequence, index, sequence.fork_length)
    block_hash = sha256(b"fork" + get_block_hash(sequence, index - 1) + tokens).digest()
    return sequence.request.cache_scope.salt + block_hash


def list_partial_block_keys(sequence: SequenceState, index: int, end: int) -> list[tuple[bytes, bytes]]:
    """Each parent key under which a sequence shares block `index`, with the tokens that it shares there.

    A partial hit reveals a block token by token, so `prefix_salt` gets no token after `prefix_length`.
    """
    scope, parent_hash = sequence.request.cache_scope, get_block_hash(sequence, index - 1)
    keys = []
    if scope.prefix_length > index * BLOCK_SIZE:
        tokens = pack_block_tokens(sequence, index, min(end, scope.prefix_length))
        keys.append((scope.prefix_salt + parent_hash, tokens))
    if scope.prefix_length < (index + 1) * BLOCK_SIZE:
        keys.append((scope.salt + parent_hash, pack_block_tokens(sequence, index, end)))
    return keys
