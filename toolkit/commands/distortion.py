"""tokenglass distortion MODEL PROMPTS --json-schema FILE"""

import argparse
from typing import Any

from toolkit.commands.arguments import (
    add_engine_arguments,
    add_flag_group,
    create_engine,
    get_flag_kwargs,
    load_json_schema,
)
from toolkit.commands.generate import OPTIONS
from toolkit.commands.json_text import parse_json_text
from toolkit.commands.reports import add_report_arguments, output_report
from toolkit.commands.trace import GENERATION_OPTIONS
from toolkit.instruments.distortion import measure_distortion
from toolkit.instruments.input_limits import MAX_JSON_FILE_BYTES, read_input_file


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a directory")
    parser.add_argument(
        "prompts",
        metavar="PROMPTS",
        help="a .json list or .jsonl file of texts or chats, or one text per line",
    )
    parser.add_argument("--json-schema", required=True, metavar="FILE", help="a file or inline JSON")
    parser.add_argument("--grammar-backend", default="llguidance", **OPTIONS["--grammar-backend"])
    add_report_arguments(parser)
    add_flag_group(parser, "generated replies", GENERATION_OPTIONS)
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    prompts, schema = _read_prompts(args.prompts), load_json_schema(args.json_schema)
    options = get_flag_kwargs(args, GENERATION_OPTIONS)
    with create_engine(args) as engine:
        report = measure_distortion(
            engine, prompts, json_schema=schema, backend=args.grammar_backend, **options
        )
    return output_report(report, args)


def _read_prompts(path: str) -> Any:
    text = read_input_file(path, MAX_JSON_FILE_BYTES)
    if path.lower().endswith(".json"):
        return parse_json_text(text, path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not path.lower().endswith(".jsonl"):
        return [line for _, line in lines]
    rows = (parse_json_text(line, f"Line {number} of {path}") for number, line in lines)
    return [row.get("messages", row) if isinstance(row, dict) else row for row in rows]
