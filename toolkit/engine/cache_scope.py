"""Which blocks of the prefix cache a request may read, and who may read the blocks that it writes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheScope:
    """A block is cached under a salt, and only a request that has that salt can find it."""

    salt: bytes = b""
    inherited_salts: tuple[bytes, ...] = ()  # only for reading: a conversation's earlier turns, oldest first
    prefix_salt: bytes = b""  # replaces `salt` for the first `prefix_length` tokens
    prefix_length: int = 0

    def get_write_salt(self, block_end: int) -> bytes:
        return self.prefix_salt if block_end <= self.prefix_length else self.salt


SHARED_SCOPE = CacheScope()  # of the Python API and batch jobs, which have one caller
