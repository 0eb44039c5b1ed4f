"""The `tokenglass` command.

Each subcommand is a module here with `configure(parser)` and `run(args) -> exit status`. Only the selected
module is imported, so a command never pays for another command's imports, such as torch.
"""

import argparse
import os
import sys
from importlib import import_module
from io import TextIOWrapper

from toolkit.commands.save_path import check_save_path
from toolkit.errors import TokenglassError
from toolkit.escape import escape_control_characters

COMMANDS = {
    "generate": "generate text, with or without a constraint",
    "bench": "benchmark the engine against transformers and other servers",
    "demo": "run a short demonstration on a small model",
    "diff": "compare two tokenizers, or a tokenizer and an id-to-bytes table",
    "audit": "check how the installed libraries handle a tokenizer",
    "trace": "trace a text through a grammar, or align a stream's chunks with its tokens",
    "serve": "start an OpenAI-compatible HTTP server",
    "probe": "test any OpenAI-compatible server for token-handling bugs",
    "compare": "find the first stage at which two engines differ",
    "inspect": "find the faults in a captured response, and name their likely causes",
    "distortion": "measure where a JSON schema overrides the model, over a file of prompts",
    "soak": "soak-test the Tokenglass server under concurrent load",
    "batch": "run a resumable batch job from a request file, locally or on Ray",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, TextIOWrapper):  # the terminal's encoding may not cover a token's text
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="tokenglass")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            command = import_module(f"toolkit.commands.{name}")
            command.configure(subparser)
            subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        check_save_path(args)
        return int(args.run(args))
    except BrokenPipeError:  # a reader such as `head` closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would raise
        return 141
    except (TokenglassError, OSError) as error:
        # The message may contain untrusted text from a server or a file.
        print(f"tokenglass: {escape_control_characters(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
