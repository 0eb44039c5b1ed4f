"""tokenglass inspect FILE"""

import argparse
from pathlib import Path

from toolkit.commands.reports import add_report_arguments, output_report
from toolkit.instruments.inspection import inspect_response


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="an SSE capture or a JSON response; - for standard input"
    )
    parser.add_argument("--tokenizer", help="the server's tokenizer, to decode the response's token ids")
    parser.add_argument("--request", metavar="FILE", help="the request's body, as a file or inline JSON")
    add_report_arguments(parser)


def run(args: argparse.Namespace) -> int:
    path = Path("/dev/stdin" if args.file == "-" else args.file)
    return output_report(inspect_response(path, args.tokenizer, args.request), args)
