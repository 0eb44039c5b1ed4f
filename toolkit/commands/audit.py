"""`tokenglass audit TOKENIZER`"""

import argparse

from toolkit.commands.reports import add_report_arguments, output_report
from toolkit.instruments.audit import PARTS, audit_tokenizer
from toolkit.tokens import load_tokenizer
from toolkit.tokens.loading import MODES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tokenizer", help="a hub id, a directory or a tokenizer file")
    parser.add_argument(
        "--tokenizer-mode", choices=MODES, default="auto", help="which of its tokenizers to use"
    )
    parser.add_argument("--only", action="append", choices=PARTS, help="run only this part; may be repeated")
    add_report_arguments(parser)


def run(args: argparse.Namespace) -> int:
    tokenizer = load_tokenizer(args.tokenizer, mode=args.tokenizer_mode)
    return output_report(audit_tokenizer(tokenizer, only=args.only), args)
