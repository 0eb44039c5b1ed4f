import shutil

import pytest

import toolkit as tk
from tests.instruments.probe.injected_faults import mutates_response
from tests.instruments.probe.proxy import proxy
from tests.instruments.views.support import MARKUP, MARKUP_TEXT, build_markup_table
from tests.server.support import scripted
from tests.tokens.real import load_real_tokenizer
from toolkit.faults.streaming import fixed_count

DISABLED_FEATURES = ("gpu", "quic", "background-networking", "component-update", "sync")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in DISABLED_FEATURES)]
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="package")
def reports():
    """One report from each instrument, on text that would be markup if it were not escaped."""
    gpt2, smollm2 = load_real_tokenizer("gpt2"), load_real_tokenizer("smollm2")
    chat = [{"role": "user", "content": MARKUP_TEXT}]

    @mutates_response
    def inject_markup(body, response):
        response.messages[0]["content"] = MARKUP if "guided_choice" in body else "Hello"

    with tk.serve(scripted("Hello.")) as server, proxy(server.url, inject_markup) as proxy_url:
        probe = tk.probe(proxy_url, checks=["forced-text"])
    return {
        "grammar": tk.trace_grammar(
            gpt2, regex="(?s).*", text=f"{MARKUP_TEXT} end", table=build_markup_table(gpt2, " end")
        ),
        "stream": tk.trace_stream(gpt2, text=MARKUP_TEXT * 2, stop="<script>!", hold_back=fixed_count),
        "diff": tk.diff_tokenizers(gpt2, build_markup_table(gpt2, " end")),
        "text diff": tk.diff_tokenizers(
            smollm2, load_real_tokenizer("sentencepiece"), texts=[MARKUP_TEXT], messages=chat
        ),
        "audit": tk.audit_tokenizer(smollm2),
        "probe": probe,
    }
