"""JSON parsing, against the standard library's parser."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit.protocol.errors import ApiError
from toolkit.protocol.parsing import parse_json

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda children: st.lists(children) | st.dictionaries(st.text(), children),
    max_leaves=20,
)


@given(JSON_VALUES, st.booleans())
def test_valid_json_is_parsed_as_by_the_standard_library(value, ensure_ascii):
    text = json.dumps(value, ensure_ascii=ensure_ascii)
    assert repr(parse_json(text.encode())) == repr(json.loads(text))  # repr also compares key order


@pytest.mark.parametrize(
    "text",
    [
        '{"city": 1, "city": 1}',
        '{"a": [{"b": {"city": 1, "other": 2, "city": 3}}]}',
        '{"city": 1, "\\u0063ity": 2}',
    ],
)
def test_duplicate_key_is_rejected_by_name(text):
    with pytest.raises(ApiError, match='duplicate key "city"') as error:
        parse_json(text.encode())
    assert error.value.status == 400
    assert parse_json(text.encode(), allow_duplicate_keys=True) == json.loads(text)


def test_same_key_in_different_objects_or_in_a_string_is_accepted():
    value = {"a": {"a": 1}, "b": [{"a": 1}, {"a": 2}], "c": '{"a": 1, "a": 2}'}
    assert parse_json(json.dumps(value).encode()) == value


def test_long_duplicate_key_is_truncated_in_the_error():
    key = "k" * 100_000
    with pytest.raises(ApiError, match=r'duplicate key "k+…k+" at line 1') as error:
        parse_json(f'{{"{key}": 1, "{key}": 2}}'.encode())
    assert len(str(error.value)) < 500
