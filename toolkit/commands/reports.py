"""Shared by the commands that produce a report: --json, --save and the exit status."""

import argparse

from toolkit.errors import RequestError
from toolkit.instruments.report import Report, validate_output_path


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--save", type=_parse_output_path, metavar="FILE", help="also save it, as .json or .html"
    )
    parser.epilog = "Exit status: 0 if no problem was found, 1 if one was found, 2 if the command failed."


def output_report(report: Report, args: argparse.Namespace) -> int:
    """Print the report, save it if --save is given, and return the exit status."""
    try:
        print(report.to_json() if args.json else report)
    finally:  # a reader such as `head` may close the pipe
        if args.save:
            report.save(args.save)
    return 0 if report.ok else 1


def _parse_output_path(path: str) -> str:
    """Validate the path while parsing arguments, so that an invalid path fails before the command runs."""
    try:
        return str(validate_output_path(path))
    except RequestError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
