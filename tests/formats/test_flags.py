"""The released command-line flags. Add a line for a new flag; changing a line breaks users' scripts."""

import dataclasses
from argparse import ArgumentParser
from importlib import import_module

import pytest

import toolkit as tk
from tests.support import ROOT
from toolkit.commands import COMMANDS, main
from toolkit.commands.arguments import ENGINE_ARGUMENTS, add_engine_arguments, get_engine_kwargs
from toolkit.commands.generate import OPTIONS


def describe_arguments(command, parser):
    """One line for each argument: its flag or its position, arity, type, choices and default."""
    for index, action in enumerate(parser._get_positional_actions()):
        if action.nargs == "A...":
            for name, subparser in action.choices.items():
                yield from describe_arguments(f"{command} {name}", subparser)
        else:
            yield f"{command} positional {index}{describe_values(action)}"
    for action in parser._get_optional_actions():
        if action.dest != "help":
            yield f"{command} {' '.join(action.option_strings)}{describe_values(action)}"


def describe_values(action):
    properties = {
        "nargs": action.nargs,
        "repeatable": type(action).__name__ in ("_AppendAction", "_ExtendAction") or None,
        "type": {int: "int", float: "float"}.get(action.type),
        "choices": action.choices and ",".join(action.choices),
        "default": action.default,
    }
    return "".join(f" {name}={value}" for name, value in properties.items() if value is not None)


def describe_commands():
    for command in COMMANDS:
        parser = ArgumentParser()
        import_module(f"toolkit.commands.{command}").configure(parser)
        yield from describe_arguments(command, parser)


def test_flags_match_release():
    expected = (ROOT / "tests/data/flags.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(describe_commands()) == sorted(expected)


def test_flags_map_to_existing_keywords():
    settings = {setting.name for setting in dataclasses.fields(tk.EngineConfig)}
    assert {flag["dest"] for flag in ENGINE_ARGUMENTS.values()} <= settings
    assert {flag["dest"] for flag in OPTIONS.values()} <= set(tk.Options.model_fields)


def test_renamed_engine_keyword_keeps_its_flag(monkeypatch):
    monkeypatch.setitem(ENGINE_ARGUMENTS["--max-running"], "dest", "max_num_seqs")
    parser = ArgumentParser()
    add_engine_arguments(parser)
    assert get_engine_kwargs(parser.parse_args(["--max-running", "3"])) == {"max_num_seqs": 3}


@pytest.mark.parametrize("arguments", [["--max-running", "3"], ["--raw"]])
def test_trace_error_names_flag_that_needs_prompt(arguments, capsys):
    assert main(["trace", "grammar", "unused-model", "--regex", "a", "--text", "a", *arguments]) == 2
    assert f"{arguments[0]} needs --prompt" in capsys.readouterr().err
