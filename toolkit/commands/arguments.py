"""Arguments that several commands share."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from toolkit.engine.config import EngineConfig
from toolkit.errors import RequestError
from toolkit.hub import read_text

if TYPE_CHECKING:
    from toolkit.engine.engine import Engine

Flags = dict[str, dict[str, Any]]  # flag -> keyword arguments of `add_argument`

# `dest` is the Engine keyword. A flag that is not given keeps the Engine's default.
ENGINE_ARGUMENTS: Flags = {
    setting.metadata["flag"]: {"dest": setting.name, **setting.metadata["argparse"]}
    for setting in fields(EngineConfig)
    if setting.metadata
}


def add_flag_group(parser: ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for flag, argparse_kwargs in flags.items():
        group.add_argument(flag, **argparse_kwargs)


def get_flag_kwargs(args: Namespace, flags: Flags) -> dict[str, Any]:
    """The values of the flags that were given, keyed by `dest`."""
    keywords = (argparse_kwargs["dest"] for argparse_kwargs in flags.values())
    return {keyword: value for keyword in keywords if (value := getattr(args, keyword)) is not None}


def add_engine_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `EngineConfig`. Each command declares `args.model` itself."""
    add_flag_group(parser, "engine", ENGINE_ARGUMENTS)


def get_engine_kwargs(args: Namespace) -> dict[str, Any]:
    return get_flag_kwargs(args, ENGINE_ARGUMENTS)


def create_engine(args: Namespace) -> "Engine":
    from toolkit.engine.engine import Engine  # deferred: importing torch would slow down --help

    return Engine(args.model, **get_engine_kwargs(args))


def add_constraint_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("constraint")
    exclusive_group = group.add_mutually_exclusive_group()
    exclusive_group.add_argument(
        "--json-schema", metavar="FILE", help="a JSON Schema, as a file or inline JSON"
    )
    exclusive_group.add_argument("--choices", nargs="+", metavar="TEXT", help="the allowed outputs")
    exclusive_group.add_argument("--choices-file", metavar="FILE", help="the allowed outputs, one per line")
    exclusive_group.add_argument("--regex", help="a regular expression that the entire output must match")
    exclusive_group.add_argument("--grammar", metavar="FILE", help="a Lark or GBNF grammar file")
    group.add_argument(
        "--strict", action="store_true", help="reject schema keywords that the grammar cannot enforce"
    )


def load_json_schema(argument: str) -> str:
    """The text of a schema that is given inline or as a file."""
    return argument if argument.lstrip().startswith("{") else read_text(argument)


def load_choices(path: str) -> list[str]:
    """The lines that are not blank. Unlike `splitlines`, this keeps characters such as U+2028 in a choice."""
    choices = [line for line in read_text(path).split("\n") if line.strip(" \t")]
    if not choices:
        raise RequestError(f"--choices-file {path} has no choices; write one per line.")
    return choices


def load_constraint_kwargs(args: Namespace) -> dict[str, Any]:
    """Keyword arguments for `compile_grammar` or a request, with any file read."""
    schema = None if args.json_schema is None else load_json_schema(args.json_schema)
    grammar = None if args.grammar is None else read_text(args.grammar)
    choices = args.choices if args.choices_file is None else load_choices(args.choices_file)
    constraints = {"json_schema": schema, "choices": choices, "regex": args.regex, "grammar": grammar}
    return {name: value for name, value in constraints.items() if value is not None} | {"strict": args.strict}
