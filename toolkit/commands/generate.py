"""`tokenglass generate`: stream one reply to the terminal."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

from toolkit.commands.arguments import (
    Flags,
    add_constraint_arguments,
    add_engine_arguments,
    add_flag_group,
    create_engine,
    get_flag_kwargs,
    load_constraint_kwargs,
)
from toolkit.commands.garbage_collection import freeze_new_objects
from toolkit.commands.reply_json import serialize_reply
from toolkit.engine.options import Options
from toolkit.errors import RequestError
from toolkit.escape import escape_control_characters
from toolkit.output.records import Chunk, Reply

# `dest` is the request option.
OPTIONS: Flags = {
    "--max-tokens": {
        "dest": "max_tokens",
        "type": int,
        "help": "default: the model's max_new_tokens, or the rest of the context",
    },
    "--min-tokens": {"dest": "min_tokens", "type": int},
    "--temperature": {
        "dest": "temperature",
        "type": float,
        "help": "0 is greedy; default: the model's generation_config.json, or 1",
    },
    "--top-k": {"dest": "top_k", "type": int},
    "--top-p": {"dest": "top_p", "type": float},
    "--min-p": {"dest": "min_p", "type": float},
    "--repetition-penalty": {"dest": "repetition_penalty", "type": float},
    "--presence-penalty": {"dest": "presence_penalty", "type": float},
    "--frequency-penalty": {"dest": "frequency_penalty", "type": float},
    "--seed": {"dest": "seed", "type": int},
    "--stop": {
        "dest": "stop",
        "action": "append",
        "metavar": "TEXT",
        "help": "a stop string; may be repeated",
    },
    "--logprobs": {
        "dest": "logprobs",
        "type": int,
        "metavar": "N",
        "help": "report each token's logprob and the top N logprobs; needs --json",
    },
    "--thinking-budget": {"dest": "thinking_budget", "type": int, "metavar": "TOKENS"},
    "--reasoning-parser": {"dest": "reasoning_parser", "choices": ["auto", "think", "none"]},
    "--grammar-backend": {"dest": "grammar_backend", "choices": ["llguidance", "xgrammar"]},
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a directory")
    parser.add_argument("prompt", help="the user's message, or - to read it from standard input")
    prompt_format_group = parser.add_mutually_exclusive_group()
    prompt_format_group.add_argument("--system", help="a system message")
    prompt_format_group.add_argument(
        "--raw", action="store_true", help="continue the prompt, with no chat template"
    )
    parser.add_argument("--json", action="store_true", help="print the whole reply, with its tokens, as JSON")
    add_flag_group(parser, "generation", OPTIONS)
    add_constraint_arguments(parser)
    add_engine_arguments(parser)


def run(args: Namespace) -> int:
    """Write the reply's text to stdout, and its reasoning and any warnings to stderr."""
    if args.logprobs is not None and not args.json:
        raise RequestError("--logprobs needs --json, the only output format that includes logprobs.")
    options = get_flag_kwargs(args, OPTIONS) | load_constraint_kwargs(args)
    Options.from_kwargs(options, {})  # validate before loading the model, which may take minutes
    prompt = _read_stdin() if args.prompt == "-" else args.prompt
    if "choices" in options:
        _start_grammar_server(options["choices"], args.grammar_backend or "llguidance")
    with freeze_new_objects(), create_engine(args) as engine:
        if args.raw:
            request = engine.prepare(prompt, **options)
        else:
            system_messages = [] if args.system is None else [{"role": "system", "content": args.system}]
            request = engine.prepare_chat([*system_messages, {"role": "user", "content": prompt}], **options)
        final_chunk: Chunk
        if args.json:
            (reply,) = engine.run([request])
            assert isinstance(reply, Reply)  # no flag sets `n`
            print(serialize_reply(reply))
            final_chunk = reply
        else:
            final_chunk = _print_chunks(engine.chunks(request))
    if final_chunk.finish_reason == "invalid":
        print(f"tokenglass: {escape_control_characters(str(final_chunk.error))}", file=sys.stderr)
        return 1
    if final_chunk.finish_reason == "length":
        print("tokenglass: the reply was truncated at the token limit.", file=sys.stderr)
    return 0


def _start_grammar_server(choices: list[str], backend_name: str) -> None:
    """A long list compiles in a worker, whose fork server can start on another core while torch loads."""
    from toolkit.grammar.fork_server import get_fork_server  # these imports are too slow for --help
    from toolkit.grammar.specs import ChoicesSpec

    if not ChoicesSpec(tuple(choices)).is_small():
        get_fork_server(backend_name)


def _print_chunks(chunks: Iterable[Chunk]) -> Chunk:
    """Return the final chunk. A terminal interleaves stdout and stderr, so reasoning ends with a newline."""
    needs_newline = False
    for chunk in chunks:
        if chunk.reasoning:
            print(escape_control_characters(chunk.reasoning), end="", file=sys.stderr, flush=True)
            needs_newline = not chunk.reasoning.endswith("\n")
        if needs_newline and (chunk.text or chunk.finish_reason):
            print(file=sys.stderr, flush=True)
            needs_newline = False
        print(
            escape_control_characters(chunk.text) if sys.stdout.isatty() else chunk.text, end="", flush=True
        )
    print()
    return chunk


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"Standard input is not UTF-8 text (see byte {error.start}).") from None
