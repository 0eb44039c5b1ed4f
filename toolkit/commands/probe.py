"""tokenglass probe URL..."""

import argparse
import sys

from toolkit.commands.reports import add_report_arguments, output_report
from toolkit.instruments.probe import probe
from toolkit.instruments.probe.checks import CHECKS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("urls", nargs="+", metavar="URL", help="such as http://localhost:8000")
    parser.add_argument(
        "--model", action="append", help="once, or once for each URL (default: the first listed)"
    )
    parser.add_argument("--api-key", action="append", help="once for each URL; '' for none")
    parser.add_argument("--label", action="append", help="a server's name in the report, once for each URL")
    parser.add_argument(
        "--check",
        action="append",
        choices=CHECKS,
        metavar="NAME",
        help="run only the checks named: %(choices)s (default: all but bad-schema, which can crash a server)",
    )
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each request (default: 60)")
    add_report_arguments(parser)


def run(args: argparse.Namespace) -> int:
    report = probe(
        args.urls,
        model=args.model[0] if args.model and len(args.model) == 1 else args.model,
        api_key=args.api_key,
        label=args.label,
        checks=args.check,
        timeout=args.timeout,
        progress=sys.stderr.isatty(),
    )
    return output_report(report, args)
