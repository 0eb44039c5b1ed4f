"""tokenglass soak MODEL"""

import argparse
import sys

from toolkit.commands.arguments import add_engine_arguments, create_engine
from toolkit.commands.reports import add_report_arguments, output_report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a hub id or a directory; a smaller model gives a higher request rate"
    )
    parser.add_argument("--requests", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--concurrency", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="seeds the request mix; default: %(default)s")
    add_engine_arguments(parser)
    parser.set_defaults(kv_cache_tokens=1024)  # small enough to force eviction and preemption
    add_report_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from toolkit.bench.soak import soak  # deferred: importing torch would slow down --help

    with create_engine(args) as engine:
        report = soak(engine, args.requests, args.concurrency, args.seed, sys.stderr.isatty())
        return output_report(report, args)
