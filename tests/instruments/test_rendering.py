"""HTML templates and terminal widths."""

import re
import subprocess
import sys
import zipfile
from html.parser import HTMLParser

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import ROOT, STORED_V1
from toolkit.instruments.blocks import CodeLine, Heading, Line, Table
from toolkit.instruments.grammar.timeline import TimelineItem, TokenTimeline
from toolkit.instruments.rendering import normalize_html
from toolkit.instruments.stream.alignment import AlignmentView
from toolkit.instruments.token_view import TokenLabel

# No spaces, backticks or control characters, which the views replace on purpose.
MARKUP_FRAGMENTS = ["<b>", "</div>", "<!--", '"', "'", "&", "&amp;", "&#34;", "{{1+1}}", "{%raw%}", "x=", "é"]
BLOCK_BUILDERS = {
    "heading": Heading,
    "sentence": Line,
    "code span": lambda text: Line(f"`{text}`"),
    "nested inline": lambda text: Line([[text]]),
    "label": lambda text: Line(TokenLabel(text.encode())),
    "tooltip": lambda text: Line(TokenLabel("", tooltip=text)),
    "code line": CodeLine,
    "table header": lambda text: Table([text], []),
    "table cell": lambda text: Table([""], [[text]]),
    "timeline item": lambda text: TokenTimeline(
        [TimelineItem(TokenLabel(text), None, [Line(text)])], [], [], []
    ),
    "timeline legend": lambda text: TokenTimeline([], [(text, "good")], [], []),
    "alignment": lambda text: AlignmentView([(text.encode(), "", text)], [len(text.encode())]),
}


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.strings = [], []
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, [name for name, _ in attributes]))
        self.strings += [value for _, value in attributes]

    def handle_endtag(self, tag):
        self.elements.append((tag, None))

    def handle_data(self, data):
        self.strings.append(data.strip())


@pytest.mark.parametrize("name", BLOCK_BUILDERS)
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.sampled_from(MARKUP_FRAGMENTS), min_size=1, max_size=8).map("".join))
@example("".join(MARKUP_FRAGMENTS))
def test_text_is_escaped_exactly_once(name, text):
    parsed, baseline = (
        ParsedHtml(normalize_html(BLOCK_BUILDERS[name](s).render_html())) for s in (text, "a")
    )
    assert parsed.elements == baseline.elements
    assert text in parsed.strings


def test_template_indentation_adds_no_whitespace():
    assert (
        re.sub("<[^>]*>", "", Line(["a", TokenLabel("b"), TokenLabel("c"), "  d"]).render_html()) == "abc  d"
    )


@pytest.mark.parametrize(
    ("text", "width"),
    [
        ("你好", 4),
        ("e\u0301", 1),  # a combining accent
        ("\u1112\u1161\u11ab", 2),  # one Hangul syllable, decomposed
        ("🦜", 2),
        ("❤\ufe0f", 2),  # emoji presentation selector
        ("👍🏽", 2),  # skin tone modifier
        ("👨\u200d👩\u200d👧", 2),  # zero-width joiner sequence
        ("🇫🇷", 2),
    ],
)
def test_table_pads_cells_by_display_width(text, width):
    lines = Table(["", ""], [[text, "|"], ["123456", "|"]]).render_text().split("\n")
    assert lines == [f"  {text}{' ' * (6 - width)}  |", "  123456  |"]


def test_alignment_view_pads_cells_by_display_width():
    assert AlignmentView([("👍🏽".encode(), "", "")], [8]).render_text().split("\n")[1:] == [
        f"  tokens 👍🏽{' ' * 21}│",
        "  bytes  f0 9f 91 8d f0 9f 8f bd│",
        f"  chunks 👍🏽{' ' * 21}│",
    ]


def test_jinja_and_wcwidth_are_imported_on_first_use():
    program = """
import sys
import toolkit as tk
report = tk.load_report(sys.argv[1])
modules = {"toolkit.instruments.template_environment", "wcwidth"}
assert str(report) and not modules & sys.modules.keys()
assert report.to_html() and modules & sys.modules.keys() == modules - {"wcwidth"}
"""
    subprocess.run([sys.executable, "-c", program, STORED_V1 / "soak.json"], check=True)


def test_wheel_contains_every_template(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    directory = "toolkit/instruments/templates"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packaged = {path.name for path in zipfile.Path(wheel, f"{directory}/").iterdir()}
    assert packaged == {path.name for path in (ROOT / directory).iterdir()}
