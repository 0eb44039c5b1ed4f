"""The work that `bad_words` adds to a step, on the engine's thread."""

from unittest.mock import patch

from tests.tokens.real import load_real_tokenizer
from toolkit.engine.bad_words import BadWords
from toolkit.tokens.token_index import TokenIndex


def test_repetitive_output_looks_up_each_suffix_of_a_word_once():
    tokenizer, words = load_real_tokenizer("gpt2"), ["a" * 50 + digit for digit in "0123456789"]
    (token_id,) = tokenizer.encode("a")
    bad_words, prefixes = BadWords(tokenizer.table, words), []
    with patch.object(
        TokenIndex, "find_equal_tokens", autospec=True, side_effect=TokenIndex.find_equal_tokens
    ) as find_equal_tokens:
        for _ in range(100):
            prefixes = bad_words.extend_prefixes(prefixes, token_id)
            completing_ids = bad_words.find_completing_ids(prefixes)
    assert {tokenizer.table.name(banned_id) for banned_id in completing_ids} == set("0123456789")
    assert 0 < find_equal_tokens.call_count <= sum(map(len, words))
