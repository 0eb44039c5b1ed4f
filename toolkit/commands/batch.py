"""`tokenglass batch MODEL INPUT OUTPUT`"""

import sys
from argparse import ArgumentParser, Namespace

from toolkit.batch.job import run_batch
from toolkit.commands.arguments import add_engine_arguments, get_engine_kwargs
from toolkit.escape import escape_control_characters


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a directory")
    parser.add_argument("input", metavar="INPUT", help="requests in OpenAI's batch JSONL, one on each line")
    parser.add_argument(
        "output", metavar="OUTPUT", help="results; the same command resumes an unfinished file"
    )
    parser.add_argument(
        "--served-model-name",
        nargs="+",
        default=[],
        metavar="NAME",
        help="additional model names that requests may use",
    )
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="run on Ray: HOST:PORT, auto, or local for this machine"
    )
    parser.add_argument(
        "--workers", type=int, help="engines on Ray; default: one for each GPU, else each node"
    )
    add_engine_arguments(parser)
    parser.epilog = "Exit status: 0 if every row succeeded, 1 if a row has an error, 2 if it could not run."


def run(args: Namespace) -> int:
    try:
        summary = run_batch(
            args.model,
            args.input,
            args.output,
            names=args.served_model_name,
            ray=args.ray,
            workers=args.workers,
            **get_engine_kwargs(args),
        )
    except KeyboardInterrupt:
        print("Stopped. The same command will resume.", file=sys.stderr)
        raise
    resumed_note = f" ({summary.resumed:,} from earlier runs)" if summary.resumed else ""
    print(
        escape_control_characters(
            f"{args.output}: {summary.rows:,} rows{resumed_note}, {summary.errors:,} with an error."
        )
    )
    if summary.superseded:
        superseded_note = f"{summary.superseded:,} rows of changed or deleted requests were moved"
        print(escape_control_characters(f"{superseded_note} to {summary.superseded_path}."))
    if summary.first_error:
        print(escape_control_characters(f"The first error: {summary.first_error}"))
    return 1 if summary.errors else 0
