import re
from contextlib import closing

import pytest

from toolkit.bench.latency import inputs, requests, runner, tool_formats

SMALL_RUN = ["--rounds", "1", "--scale", "0.02"]


def run_groups(capsys, groups, *arguments):
    """The value of each variant, by the row's description."""
    runner.main([*SMALL_RUN, *arguments, *(f"--group={group}" for group in groups)])
    rows = {}
    for line in capsys.readouterr().out.splitlines():
        cells = re.findall(
            r"(\S.*?) +(-?[\d,.]+)(?:  |$)(?=[A-Za-z]|$)", line[runner.WORK_WIDTH + runner.UNIT_WIDTH :]
        )
        rows[line[: runner.WORK_WIDTH].strip()] = {name: float(text.replace(",", "")) for name, text in cells}
    return rows


def test_requests_are_timed_through_python_and_each_api(capsys):
    rows = run_groups(capsys, ["requests"])
    assert {"4 messages", "3 new tools", "20 streamed tokens"} <= rows.keys()
    for values in rows.values():
        assert list(values) == ["Python", "Chat Completions", "Responses", "Messages"]
        assert min(values.values()) > 0


def test_choices_are_timed_through_python_http_and_the_command(capsys, monkeypatch):
    def measure_first_row(settings):
        with closing(requests.measure_choices(settings)) as rows:
            yield next(rows)

    monkeypatch.setitem(runner.GROUPS, "choices", measure_first_row)  # each row starts two processes
    values = run_groups(capsys, ["choices"])["5 choices"]
    assert list(values) == ["Python", "HTTP", "command", "token by token"]
    assert min(values.values()) > 0


def test_tool_formats_are_timed(capsys, monkeypatch):
    monkeypatch.setattr(tool_formats, "TEMPLATES", ("gptoss", "gemma4"))
    rows = run_groups(capsys, ["tool-formats"])
    assert list(rows) == ["gptoss, 3 tools", "gptoss, parsing", "gemma4, 3 tools", "gemma4, parsing"]
    assert min(rows["gemma4, 3 tools"].values()) > 0


def test_inputs_have_their_size_and_are_never_repeated():
    assert len(set(inputs.create_choices(500))) == 500
    assert [message["role"] for message in inputs.create_history(4)] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert inputs.create_functions(2) != inputs.create_functions(2)


@pytest.mark.slow
def test_every_group_runs(capsys):
    rows = run_groups(capsys, runner.GROUPS)
    assert len(rows) == 19 + 2 * len(tool_formats.TEMPLATES)
    assert all(rows.values())
