import json
import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import RequestError
from toolkit.instruments.blocks import Table
from toolkit.instruments.token_view import TokenLabel, escape_invisible, quote_token


@pytest.fixture
def report():
    return tk.trace_grammar(load_real_tokenizer("gpt2"), regex="(?s).*", text="a \x1b[2J\u202e🦜")


def test_whitespace_and_invalid_utf8_are_escaped():
    assert escape_invisible(" a\t\n\u00a0\u200b␣\\é".encode() + b"\xa0") == r"␣a\t\n\u00a0\u200b\u2423\\é\xa0"
    assert (quote_token("`"), TokenLabel(b"").format_label()) == (r"`\x60`", "∅")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=3) | st.text(max_size=3).map(str.encode)).map(b"".join))
def test_escaped_text_is_printable_and_round_trips(data):
    escaped = escape_invisible(data)
    assert escaped.isprintable() and " " not in escaped

    def unescape(match):
        escape = match[0]
        return (
            bytes.fromhex(escape[2:].decode())
            if escape[1:2] == b"x"
            else escape.decode("unicode_escape").encode()
        )

    assert re.sub(rb"\\(x..|u....|U........|.)", unescape, escaped.replace("␣", " ").encode()) == data


def test_table_counts_omitted_rows_and_aligns_wide_text():
    table = Table(["a", "b"], [["你好", 1], ["x", 2], ["y", 3]], limit=2)
    assert table.render_text().split("\n") == ["  a     b", "  你好  1", "  x     2", "… and 1 more."]


def test_terminal_output_has_no_control_characters(report):
    for text in (str(report), report.to_json()):
        assert not {c for c in text if unicodedata.category(c) in ("Cc", "Cf")} - {"\n"}
    assert repr(report) == report.finding == str(report).split("\n")[0]


def test_html_is_deterministic(report):
    assert report.to_html() == report.to_html()


def test_saved_json_is_versioned_and_preserves_bytes(report, tmp_path):
    report.save(tmp_path / "trace.JSON")
    saved = json.loads((tmp_path / "trace.JSON").read_text())
    assert (saved["format"], saved["version"], saved["ok"]) == ("tokenglass/grammar-trace", 1, True)
    assert b"".join(bytes.fromhex(step["bytes"]) for step in saved["steps"]).decode() == report.text


def test_invalid_output_path_is_rejected(report, tmp_path):
    with pytest.raises(RequestError, match=r"\.json or \.html"):
        report.save(tmp_path / "trace.txt")
    with pytest.raises(RequestError, match=r"output directory .* does not exist"):
        report.save(tmp_path / "missing/trace.html")


def test_plot_shows_allowed_count_per_step(report):
    (lines,) = report.plot().axes[0].collections
    assert [segment[1, 1] for segment in lines.get_segments()] == [step.allowed for step in report.steps]
    with pytest.raises(RequestError, match="nothing to plot"):
        tk.trace_stream(load_real_tokenizer("gpt2"), text="a").plot()
