"""Lookups by bytes equal a scan of the table."""

from hypothesis import given
from hypothesis import strategies as st

from toolkit.tokens.table import TokenKind, TokenTable
from toolkit.tokens.token_index import TokenIndex

SHORT_BYTES = st.lists(st.sampled_from(b"\0a\xff"), max_size=3).map(bytes)


@given(st.lists(SHORT_BYTES, max_size=30), SHORT_BYTES)
def test_lookups_equal_a_linear_scan(rows, data):
    index = TokenIndex(TokenTable(rows, [TokenKind.TEXT if row else TokenKind.PADDING for row in rows]))
    entries = sorted((row, token_id) for token_id, row in enumerate(rows) if row)
    assert index.find_equal_tokens(data) == [i for row, i in entries if row == data]
    assert index.find_prefix_tokens(data) == [i for row, i in entries if data.startswith(row)]
    assert index.find_tokens_starting_with(data) == [i for row, i in entries if row.startswith(data)]
