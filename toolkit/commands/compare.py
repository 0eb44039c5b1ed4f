"""tokenglass compare CANDIDATE REFERENCE"""

import argparse
from pathlib import Path
from typing import Any

from toolkit.commands.json_text import parse_json_text
from toolkit.commands.reports import add_report_arguments, output_report
from toolkit.errors import RequestError
from toolkit.instruments.compare import compare_engines
from toolkit.instruments.input_limits import read_input_file

MAX_PROMPT_FILE_BYTES = 32 * 2**20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="CANDIDATE", help="a server's URL, a hub id or a directory")
    parser.add_argument("b", metavar="REFERENCE", help="the same; transformers loads a hub id or directory")
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="a user's text; repeatable")
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="a JSON list of texts, chats or requests"
    )
    parser.add_argument("--tokenizer", help="the reference's tokenizer; two URLs require it")
    parser.add_argument(
        "--model", action="append", help="once, or once for each URL (default: the first listed)"
    )
    parser.add_argument("--api-key", action="append", help="once for each URL; '' for none")
    parser.add_argument("--seed", type=int, default=0, help="for the temperature test (default: 0)")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each request (default: 120)")
    add_report_arguments(parser)


def run(args: argparse.Namespace) -> int:
    prompts = args.prompt
    if args.prompts:
        prompts = [*(prompts or []), *_read_prompt_file(args.prompts)]
    report = compare_engines(
        args.a,
        args.b,
        prompts,
        tokenizer=args.tokenizer,
        model=args.model[0] if args.model and len(args.model) == 1 else args.model,
        api_key=args.api_key,
        seed=args.seed,
        timeout=args.timeout,
    )
    return output_report(report, args)


def _read_prompt_file(path: Path) -> list[Any]:
    prompts = parse_json_text(read_input_file(path, MAX_PROMPT_FILE_BYTES), str(path))
    if not isinstance(prompts, list):
        raise RequestError(f"{path} must contain a JSON list of prompts.")
    return prompts
