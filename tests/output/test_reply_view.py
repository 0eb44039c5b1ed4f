"""`Reply.to_frame` and the HTML view of a reply."""

import math
from html.parser import HTMLParser

from toolkit.output.records import Reply, Token, ToolCall
from toolkit.output.reply_view import MAX_DISPLAYED_TOKENS

MARKUP = '"><script>alert(1)</script>\x1b\u202e'


class ParsedPage(HTMLParser):
    def __init__(self, reply):
        super().__init__()
        self.tags, self.token_attributes, self.text = set(), [], ""
        self.feed(reply._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if "title" in dict(attrs):
            self.token_attributes.append(dict(attrs))

    def handle_data(self, data):
        self.text += data


def test_frame_has_a_row_for_each_token():
    top = (Token(9, b"b", "b", -0.5),)
    frame = Reply(tokens=[Token(7, b"a", "a", -1.0, top), Token(2, b"", "</s>", forced=True)]).to_frame()
    assert frame.iloc[0].tolist() == [7, "a", b"a", -1.0, math.exp(-1), False, [("b", -0.5)]]
    assert frame.token[1] == "</s>" and frame.forced[1] and math.isnan(frame.logprob[1])
    assert list(Reply().to_frame().columns) == list(frame.columns)


def test_colour_follows_the_logprob():
    logprobs = [0.0, -1.0, -1.0, -30.0, None]
    page = ParsedPage(Reply(tokens=[Token(1, b"a", "a", logprob) for logprob in logprobs]))
    styles = [attributes["style"] for attributes in page.token_attributes]
    assert styles[1] == styles[2] and len(set(styles)) == 4
    assert "logprob -1.000 (36.8%)" in page.token_attributes[1]["title"]


def test_token_text_stays_text():
    token = Token(1, MARKUP.encode(), MARKUP, -1.0)
    tokens = [
        Token(1, token.bytes, MARKUP, -1.0, (token,)),
        Token(2, b"\xf0\x9f", "?"),
        Token(3, b"", "<eos>"),
    ]
    page = ParsedPage(Reply(tokens=tokens, error=MARKUP))
    assert page.tags == {"div", "span"} and "<script>" in page.token_attributes[0]["title"]
    assert '"><script>alert(1)</script>\\x1b\\u202e\\xf0\\x9f<eos>' in page.text


def test_reply_without_tokens_shows_its_text_and_calls():
    page = ParsedPage(Reply("<b>Hi", tool_calls=[ToolCall(0, name="add", arguments="{}")]))
    assert page.tags == {"div"} and "<b>Hi\n\nadd({})" in page.text


def test_long_reply_is_truncated():
    page = ParsedPage(Reply(tokens=[Token(1, b"a", "a")] * (MAX_DISPLAYED_TOKENS + 1)))
    assert len(page.token_attributes) == MAX_DISPLAYED_TOKENS and "4,097 tokens" in page.text
