"""The grammar trace: the token bitmask, the grammar's bytes and the masked probability at every step."""
