"""`tk.load_report` on released files, on reports saved today, and on files that it must reject."""

import copy
import json
import subprocess
import sys

import pytest
from pandas.testing import assert_frame_equal

import toolkit as tk
from tests.formats.live_reports import get_live_report
from tests.support import STORED_V1
from toolkit.bench.profiler import Profile, Span
from toolkit.bench.results import Benchmark
from toolkit.instruments.report_file import MAX_DEPTH, MAX_FILE_BYTES

STORED_REPORTS = sorted(STORED_V1.rglob("*.json"))
HEAD = {"format": "tokenglass/other-kind", "version": 1, "finding": "Found.", "ok": True}
MARKUP = '<script>alert("x")</script>\x1b[2J\ud800'
each_stored_report = pytest.mark.parametrize(
    "path", STORED_REPORTS, ids=lambda path: str(path.relative_to(STORED_V1))
)


@pytest.fixture
def load_document(tmp_path):
    def load(document):
        (tmp_path / "report.json").write_text(json.dumps(document))
        return tk.load_report(tmp_path / "report.json")

    return load


def load_stored(name):
    return tk.load_report(STORED_V1 / f"{name}.json")


@each_stored_report
def test_released_report_loads_displays_and_saves_unchanged(path, tmp_path):
    expected, report = json.loads(path.read_text()), tk.load_report(str(path))
    head = {"format": f"tokenglass/{report.kind}", "version": 1, "finding": report.finding, "ok": report.ok}
    assert head | report.data == expected
    assert str(report).startswith(f"{report.finding}\n")
    assert len(report.to_frame()) > 0
    report.save(tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_bytes() == path.read_bytes()
    assert copy.deepcopy(report).to_html() == report.to_html()


def test_loaded_reports_have_their_own_members():
    benchmark = load_stored("benchmark")
    assert benchmark.summary().loc[("extract", 1, "tokenglass"), "requests/s"] == 16.720114
    assert str(benchmark) == str(Benchmark.load(STORED_V1 / "benchmark.json"))
    assert "summary" in dir(benchmark) and not hasattr(benchmark, "chunks")
    assert load_stored("grammar-trace").ending.found == b"."
    assert [step.bytes for step in load_stored("stream-trace").steps] == [b"one", b" two"]
    assert load_stored("probe").servers[0]["usage-counts"].verdict == "pass"
    assert load_stored("soak").sent["disconnect"] == 11
    assert [trap.count for trap in load_stored("tokenizer-audit").traps] == [17]
    assert load_stored("tokenizer-diff").vocabulary[0].ids == [700]
    assert load_stored("nested/tokenizer-diff").text["failed_trips"][0].back == b"\xff two"
    assert load_stored("profile").plot().axes[0].get_xlabel() == "% of the steps' time"


@pytest.mark.parametrize("name", ["grammar-trace", "stream-trace", "tokenizer-audit", "tokenizer-diff-chat"])
def test_loaded_frame_equals_original(name, load_document):
    report = get_live_report(name)
    assert_frame_equal(load_document(json.loads(report.to_json())).to_frame(), report.to_frame())


@pytest.mark.parametrize("name", ["stream-trace", "tokenizer-audit"])
def test_loaded_view_equals_original(name, load_document):
    report = get_live_report(name)
    assert str(load_document(json.loads(report.to_json()))) == str(report)


def test_loading_imports_neither_torch_nor_the_server():
    program = (
        "import sys, toolkit as tk; [str(tk.load_report(path)) for path in sys.argv[1:]]; "
        "print([name for name in ('torch', 'fastapi') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, *STORED_REPORTS], text=True) == "[]\n"


def test_saved_finding_and_unknown_keys_are_kept(load_document):
    document = json.loads((STORED_V1 / "probe.json").read_text()) | {"finding": "Reworded.", "added": [1]}
    document["servers"][0]["results"][0] |= {"check": "added-check", "verdict": "fail", "added": 2}
    report = load_document(document)
    assert json.loads(report.to_json()) == document
    assert str(report).startswith("Reworded.") and "fails added-check" in str(report)


def test_profile_of_a_partial_step_loads(load_document):
    profile = Profile([Span("phase", "deliver", 0.0, 0.001)])
    assert str(load_document(json.loads(profile.to_json()))) == "The engine ran no step."


def test_unregistered_kind_is_shown_as_bounded_tables(load_document):
    rows = [{"name": f"row {index}", "shares": {"matmul": 0.25}} for index in range(1000)]
    sections = {f"section {index}": {"key": index} for index in range(1000)}
    report = load_document(HEAD | {"device": "H100", "rows": rows} | sections)
    assert report.to_frame().to_dict("records") == rows
    view = str(report)
    assert all(text in view for text in ("H100", "matmul: 0.25", "30 of 1,000 rows", "other sections"))
    assert len(view) < 3000


def replace_strings(value, key=""):
    """Put markup into every free-text string. Bytes and enums must stay valid."""
    typed = (
        "format bytes seen unfinished found expected back a b kind choice outcome nature reason cause verdict"
    )
    if isinstance(value, dict):
        return {name: replace_strings(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [replace_strings(item, key) for item in value]
    if not isinstance(value, str) or key in typed.split():
        return value
    return value + (MARKUP if key in ("finding", "detail", "message") else MARKUP[:-1])


@each_stored_report
@pytest.mark.parametrize("registered", [True, False])
def test_text_from_the_file_is_escaped(path, registered, load_document):
    document = replace_strings(json.loads(path.read_text()))
    report = load_document(document if registered else document | {"format": HEAD["format"], MARKUP: 1})
    page = report.to_html().encode()
    assert b"<script" not in page and b"&lt;script&gt;" in page
    assert b"\x1b" not in str(report).encode()


def test_bom_crlf_and_indentation_make_no_difference(tmp_path):
    expected = load_stored("tokenizer-audit").to_json()
    text = json.dumps(json.loads(expected), indent=2, ensure_ascii=False)
    (tmp_path / "edited.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert tk.load_report(tmp_path / "edited.json").to_json() == expected


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("soak", "tokenglass/soak", "other/soak", "not a Tokenglass report"),
        ("soak", "tokenglass/soak", "tokenglass/<b>", "not a Tokenglass report"),
        ("soak", '"version": 1', '"version": 2', "format version 2.*upgrade Tokenglass"),
        ("soak", '"version": 1', '"version": true', '"version" must be a positive integer'),
        ("soak", '"finding"', '"summary"', '"finding" must be a string'),
        ("soak", '"ok": true', '"ok": "yes"', '"ok" must be true or false'),
        ("soak", '"problems": [], ', "", "damaged report: problems: Field required"),
        ("soak", "1.44140625", "NaN", "non-finite number nan"),
        ("soak", "1.44140625", "1e999", "non-finite number inf"),
        ("soak", "1.44140625}", "1.4", "not valid JSON"),
        ("grammar-trace", '"seen": "2e"', '"seen": "zz"', r"steps\.1\.seen: .*hex"),
        ("probe", '"verdict": "pass"', '"verdict": "fine"', r"servers\.0\.results\.0\.verdict"),
        ("benchmark", '"contender"', '"target"', "incomplete or inconsistent.*contender"),
        ("stream-trace", '"cuts": []', '"cuts": [{"step": 9, "offset": 1, "cause": "rule"}]', "inconsistent"),
    ],
)
def test_damaged_report_error_names_file_and_cause(tmp_path, name, old, new, message):
    (tmp_path / "bad.json").write_text((STORED_V1 / f"{name}.json").read_text().replace(old, new))
    with pytest.raises(tk.TokenglassError, match=rf"bad\.json .*{message}"):
        tk.load_report(tmp_path / "bad.json")


def test_other_files_are_rejected(tmp_path):
    load_stored("soak").save(tmp_path / "soak.html")
    for path, message in [
        (tmp_path / "soak.html", r"saved as \.json"),
        (tmp_path / "missing.json", "No such file"),
        (tmp_path, "Is a directory"),
        (STORED_V1 / "batch-results.jsonl", "not valid JSON"),
        (None, "path must be a string or a Path"),
    ]:
        with pytest.raises(tk.TokenglassError, match=message):
            tk.load_report(path)
    with pytest.raises(tk.TokenglassError, match="is a soak report, not a benchmark"):
        Benchmark.load(STORED_V1 / "soak.json")


def test_size_and_depth_limits(tmp_path, load_document):
    nested = json.loads("[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1))
    assert load_document(HEAD | {"nested": nested}).data == {"nested": nested}
    with pytest.raises(tk.TokenglassError, match="deeper than 32 levels"):
        load_document(HEAD | {"nested": [nested]})
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(tk.TokenglassError, match="the limit for a report is 268,435,456"):
        tk.load_report(tmp_path / "large.json")
