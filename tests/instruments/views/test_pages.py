"""Saved pages, in Chromium."""

import re

import pytest

from tests.instruments.views.support import assert_selection_shows_step, assert_view_is_safe_and_readable


def open_saved_page(browser, report, path, **settings):
    report.save(path)
    page = browser.new_page(**settings)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert requests == [path.as_uri()]
    return page


@pytest.mark.parametrize(("scheme", "width"), [("light", 1100), ("dark", 420)])
def test_saved_pages_are_self_contained_and_readable(browser, reports, tmp_path, scheme, width):
    for name, report in reports.items():
        settings = {"color_scheme": scheme, "viewport": {"width": width, "height": 800}}
        with open_saved_page(browser, report, tmp_path / f"{name}.html", **settings) as page:
            page.screenshot(path=tmp_path / f"{name}.png", full_page=True)
            assert_view_is_safe_and_readable(page.locator(".tg-report"), report, scheme)
            displayed_text = page.inner_text("body").replace("\n", "")
            assert name == "audit" or re.search("</?script", displayed_text), (
                name
            )  # an audit has no input text


def test_token_selection_works_without_javascript(browser, reports, tmp_path):
    with open_saved_page(
        browser, reports["grammar"], tmp_path / "trace.html", java_script_enabled=False
    ) as page:
        assert_selection_shows_step(page.locator(".tg-report"))
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        step = page.locator(".tg-step:visible")
        assert step.count() == 1 and step.inner_text().startswith("Step 2,")
        assert step.bounding_box()["y"] > page.locator(".tg-strip summary").last.bounding_box()["y"]
