"""A reply's tokens as a table, and as HTML coloured by logprob. `Reply` imports it on first use."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from toolkit.escape import escape_control_characters

MAX_DISPLAYED_TOKENS = 4096
_LEGEND_PROBABILITIES = (1, 0.5, 0.1, 0.01)
_SATURATION_LOGPROB = math.log(0.01)  # this and lower logprobs have the strongest colour
_NO_LOGPROB_COLOR = "rgba(128, 128, 128, 0.15)"
_ENVIRONMENT = Environment(loader=PackageLoader("toolkit.output"), autoescape=True, undefined=StrictUndefined)

# The functions take `records.Token`s as Any, because that module imports this one.


class _TokenSpan(NamedTuple):
    label: str
    tooltip: str
    color: str
    is_forced: bool
    ends_line: bool


def build_token_frame(tokens: Sequence[Any]) -> pd.DataFrame:
    rows = [
        (
            token.id,
            token.name,
            token.bytes,
            token.logprob,
            None if token.logprob is None else math.exp(token.logprob),
            token.forced,
            [(top.name, top.logprob) for top in token.top],
        )
        for token in tokens
    ]
    frame = pd.DataFrame(rows, columns=["id", "token", "bytes", "logprob", "probability", "forced", "top"])
    frame = frame.astype({"id": int, "logprob": float, "probability": float, "forced": bool})
    return frame.rename_axis("position")


def render_reply_html(tokens: Sequence[Any], text: str, finish_reason: str | None, error: str | None) -> str:
    """`text` is shown if there are no tokens, as in a reply that was parsed from a string."""
    has_logprobs = any(token.logprob is not None for token in tokens)
    summary = [
        (bool(tokens), f"{len(tokens):,} token{'' if len(tokens) == 1 else 's'}"),
        (len(tokens) > MAX_DISPLAYED_TOKENS, f"the first {MAX_DISPLAYED_TOKENS:,} are shown"),
        (finish_reason is not None, f"finish_reason: {finish_reason}"),
        (error is not None, escape_control_characters(str(error))),
        (any(token.forced for token in tokens), "dotted: forced by the grammar"),
        (bool(tokens) and not has_logprobs, "pass logprobs=0 to colour them"),
    ]
    return _ENVIRONMENT.get_template("reply.html").render(
        tokens=list(map(_build_span, tokens[:MAX_DISPLAYED_TOKENS])),
        text=escape_control_characters(text),
        summary=" · ".join(part for is_shown, part in summary if is_shown),
        legend=[(f"{p:.0%}", _get_color(math.log(p))) for p in _LEGEND_PROBABILITIES if has_logprobs],
    )


def _build_span(token: Any) -> _TokenSpan:
    lines = [f"id {token.id}"]
    if token.logprob is not None:
        lines[0] += f", logprob {token.logprob:.3f} ({math.exp(token.logprob):.1%})"
    lines += [f"{math.exp(top.logprob):.1%} {_format_label(top)!r}" for top in token.top]
    ends_line = token.bytes.endswith(b"\n")
    return _TokenSpan(
        _format_label(token), "\n".join(lines), _get_color(token.logprob), token.forced, ends_line
    )


def _format_label(token: Any) -> str:
    text = token.bytes.decode(errors="backslashreplace") or token.name
    return escape_control_characters(text).replace("\n", "↵").replace("\t", "⇥")


def _get_color(logprob: float | None) -> str:
    """From faint blue for a certain token to orange. It is translucent, to suit dark themes too."""
    if logprob is None:
        return _NO_LOGPROB_COLOR
    fraction = math.sqrt(min(max(logprob / _SATURATION_LOGPROB, 0), 1))
    red, green, blue = (round(a + (b - a) * fraction) for a, b in ((60, 255), (140, 110), (255, 0)))
    return f"rgba({red}, {green}, {blue}, {0.12 + 0.53 * fraction:.2f})"
