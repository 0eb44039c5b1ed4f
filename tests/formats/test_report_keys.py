"""Reports are saved with the keys and enum values that a release wrote."""

import json
from dataclasses import dataclass

import pytest
from pydantic import TypeAdapter

import toolkit as tk
from tests.engine.conftest import create_tiny_engine
from tests.formats.live_reports import BUILDERS, get_live_report
from tests.support import STORED_V1
from toolkit.bench import workloads
from toolkit.bench.contenders import PythonApi
from toolkit.bench.machine import PeakRates
from toolkit.bench.profiler import Profile
from toolkit.bench.results import Benchmark
from toolkit.bench.soak import REQUEST_WEIGHTS, SoakReport
from toolkit.bench.timing import Plan, benchmark
from toolkit.instruments.diff.vocabulary import Cause
from toolkit.instruments.grammar.records import Choice, Nature, Outcome
from toolkit.instruments.probe.report import ProbeReport
from toolkit.instruments.saved_keys import saved_keys, to_saved_dict
from toolkit.instruments.stream.report import StreamTrace
from toolkit.output.holdback import HoldBackReason
from toolkit.tokens.table import TokenKind


def read_stored(name):
    return json.loads((STORED_V1 / f"{name}.json").read_text())


def collect_key_paths(value, path=""):
    if isinstance(value, dict):
        return {p for key, item in value.items() for p in collect_key_paths(item, f"{path}.{key}")} | {path}
    if isinstance(value, list):
        return {p for item in value for p in collect_key_paths(item, path)} | {path}
    return {path}


@pytest.mark.parametrize("name", BUILDERS)
def test_instrument_saves_released_keys(name):
    saved, expected = json.loads(get_live_report(name).to_json()), read_stored(f"nested/{name}")
    assert collect_key_paths(saved) == collect_key_paths(expected)
    assert (saved["format"], saved["version"]) == (expected["format"], 1)


@pytest.mark.parametrize("report_class", [Benchmark, ProbeReport, Profile, SoakReport, StreamTrace])
def test_report_class_rewrites_released_file(report_class):
    expected = read_stored(report_class.kind)
    saved = json.loads(TypeAdapter(report_class).validate_python(expected).to_json())
    assert saved | {"finding": ""} == expected | {"finding": ""}  # the wording is not part of the format


def test_benchmark_and_profile_save_released_keys(monkeypatch):
    monkeypatch.setattr("toolkit.bench.timing.measure_peak_rates", lambda _: PeakRates(1e9, 1e9))
    plan = Plan({"classify": workloads.classify}, [1], rounds=1, requests=1)
    with create_tiny_engine(kv_cache_tokens=1024) as engine, tk.profile(engine) as profile:
        saved = json.loads(benchmark(engine, [PythonApi(engine)], plan).to_json())
    expected = read_stored("benchmark")
    assert list(saved["rows"][0]) == list(expected["rows"][0])
    assert saved["setting"].keys() | {"tile", "threads"} == expected["setting"].keys()  # those are CPU-only
    assert saved["setting"]["tokenglass"] == tk.__version__
    assert profile.seconds().keys() == {"schedule", "forward", "sample", "deliver"}


def test_soak_clients_keep_released_names():
    assert REQUEST_WEIGHTS.keys() >= read_stored("soak")["sent"].keys()


@pytest.mark.parametrize(
    ("enum", "values"),
    [
        (Choice, "sampled, forced, off the mask, rejected"),
        (Outcome, "accepted, invalid, rejected, unfinished, empty mask"),
        (Nature, "tokenisation, spelling, real"),
        (HoldBackReason, "stop, markup, character, rule"),
        (TokenKind, "text, control, added, padding"),
        (
            Cause,
            "collapsed duplicates, shift, lossy UTF-8, prefix space, undecoded notation, "
            "control seen as text, text seen as control, renamed control, other kind, missing rows, "
            "extra rows, moved rows, other bytes, text read as notation",
        ),
    ],
)
def test_saved_enum_has_released_values(enum, values):
    assert {member.value for member in enum} == set(values.split(", "))


def test_renamed_field_keeps_its_key():
    @saved_keys(grammar_bytes="seen")
    @dataclass
    class Renamed:
        grammar_bytes: bytes

    assert to_saved_dict(Renamed(b"a")) == {"seen": b"a"}
    assert TypeAdapter(Renamed).validate_python({"seen": "61"}) == Renamed(b"a")


def test_field_without_declared_key_is_an_error():
    @dataclass
    class Renamed:
        grammar_bytes: bytes

    with pytest.raises(TypeError, match="no @saved_keys"):
        to_saved_dict(Renamed(b"a"))
    with pytest.raises(TypeError, match=r"differ in \['grammar_bytes', 'seen'\]"):
        saved_keys(seen="seen")(Renamed)
