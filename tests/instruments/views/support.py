"""Assertions that apply to every report's HTML, in a standalone page and in JupyterLab."""

from dataclasses import replace

MARKUP = '<script>document.title="run"</script><img src=x class=injected>'
MARKUP_TEXT = f"{MARKUP} $a$\t🦜\n"

# The minimum WCAG contrast ratio between text and its composited background.
MIN_CONTRAST_SCRIPT = """(report, canvas) => {
  const parse = colour => [...colour.match(/[\\d.]+/g).map(Number), 1];
  const over = (top, below) => below.map((c, i) => top[i] * top[3] + c * (1 - top[3]));
  const behind = e => e ? over(parse(getComputedStyle(e).backgroundColor), behind(e.parentElement)) : canvas;
  const light = rgb => rgb.reduce((sum, c, i) => sum + [0.2126, 0.7152, 0.0722][i] * (c / 255) ** 2.2, 0.05);
  return Math.min(...[...report.querySelectorAll('.tg-finding, code, td')].map(e => {
    const ratio = light(over(parse(getComputedStyle(e).color), behind(e))) / light(behind(e));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def build_markup_table(tokenizer, text):
    """The tokenizer's table, with the token for `text` replaced by markup."""
    (token,) = tokenizer.encode(text)
    rows = list(tokenizer.table.rows)
    rows[token] = MARKUP.encode()
    return replace(tokenizer.table, rows=rows)


def assert_view_is_safe_and_readable(view, report, scheme):
    assert view.locator(".tg-finding").inner_text().replace("`", "") == report.finding.replace("`", "")
    assert view.locator("script, .injected, mjx-container, a").count() == 0
    assert view.page.title() != "run"
    assert view.evaluate(MIN_CONTRAST_SCRIPT, [18] * 3 if scheme == "dark" else [255] * 3) >= 4.5
    assert view.evaluate("view => view.scrollWidth <= view.clientWidth + 1")
    assert view.evaluate("view => [...view.querySelectorAll('img')].every(img => img.naturalWidth > 0)")


def assert_selection_shows_step(view):
    """For the grammar trace, whose last token has a byte mismatch and is initially selected."""
    tokens, steps = view.locator(".tg-strip summary"), view.locator(".tg-step")
    displayed_text = "".join(tokens.all_inner_texts())
    assert "<script>" in displayed_text and "␣$a$\\t\\xf0\\x9f\\xa6\\x9c\\n" in displayed_text
    assert steps.last.is_visible() and "<script>" in steps.last.inner_text()
    assert not steps.nth(1).is_visible()
    tokens.nth(1).click()
    assert steps.nth(1).is_visible() and steps.nth(1).inner_text().startswith("Step 1, at byte 1")
