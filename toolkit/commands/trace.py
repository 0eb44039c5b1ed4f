"""`tokenglass trace grammar` and `tokenglass trace stream`."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable

from toolkit.commands.arguments import (
    ENGINE_ARGUMENTS,
    Flags,
    add_constraint_arguments,
    add_engine_arguments,
    add_flag_group,
    create_engine,
    get_engine_kwargs,
    get_flag_kwargs,
    load_constraint_kwargs,
)
from toolkit.commands.generate import OPTIONS
from toolkit.commands.reports import add_report_arguments, output_report
from toolkit.errors import RequestError
from toolkit.grammar import compile_grammar
from toolkit.grammar.whitespace import DEFAULT_WHITESPACE, Whitespace
from toolkit.instruments.grammar.trace import trace_grammar
from toolkit.instruments.input_limits import MAX_FILE_BYTES, MAX_TEXT_BYTES, read_input_file
from toolkit.instruments.inspection.captured_ids import read_captured_ids
from toolkit.instruments.report import Report
from toolkit.instruments.stream.captures import is_event_stream, parse_capture
from toolkit.instruments.stream.trace import trace_stream
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.loading import MODES

GENERATION_FLAGS = (
    "--max-tokens", "--temperature", "--top-k", "--top-p", "--min-p", "--seed", "--thinking-budget",
)  # fmt: skip
# Without the help texts of `generate`, which state that command's defaults.
GENERATION_OPTIONS: Flags = {
    flag: OPTIONS[flag] | {"help": None, "metavar": None} for flag in GENERATION_FLAGS
}


def configure(parser: ArgumentParser) -> None:
    subparsers = parser.add_subparsers(required=True, metavar="TRACE")
    _configure_grammar(
        subparsers.add_parser("grammar", help="trace a text or a generated reply through a constraint")
    )
    _configure_stream(subparsers.add_parser("stream", help="compare a stream's chunks with its tokens"))


def run(args: Namespace) -> int:
    return output_report(args.trace(args), args)


def _configure_grammar(parser: ArgumentParser) -> None:
    _add_shared_arguments(parser)
    parser.add_argument(
        "--prompt", help="load the model, and compute the text's logprobs or generate a reply"
    )
    parser.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    parser.add_argument("--grammar-backend", default="llguidance", **OPTIONS["--grammar-backend"])
    parser.add_argument("--compare", action="store_true", help="compare with the other grammar backend")
    parser.add_argument("--table", help="the grammar's id-to-bytes table: a tokenizer or a JSON file")
    parser.add_argument(
        "--whitespace",
        type=_parse_whitespace,
        metavar="N",
        help="allow N consecutive whitespace characters in JSON, or `any`",
    )
    parser.add_argument("--step", type=int, metavar="N", help="show this step; default: the first problem")
    add_constraint_arguments(parser)
    add_flag_group(parser, "generated reply", GENERATION_OPTIONS)
    add_engine_arguments(parser)
    parser.set_defaults(trace=_trace_grammar)


def _configure_stream(parser: ArgumentParser) -> None:
    _add_shared_arguments(parser)
    parser.add_argument(
        "--chunks", metavar="FILE", help="a server's events as curl saves them, or a JSON list"
    )
    parser.add_argument("--stop", default=[], **OPTIONS["--stop"])
    parser.add_argument("--include-stop", action="store_true", help="keep the stop string in the text")
    parser.add_argument("--tokenizer-mode", choices=MODES, default="auto")
    parser.set_defaults(trace=_trace_stream)


def _add_shared_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id, a directory or a tokenizer file")
    input_group = parser.add_mutually_exclusive_group()
    input_group.add_argument("--text", help="the text to replay")
    input_group.add_argument(
        "--text-file", metavar="FILE", help="read the text from a file, preserving line endings"
    )
    input_group.add_argument("--ids", type=_parse_ids, help="the ids to replay, such as 1,2,3")
    add_report_arguments(parser)


def _trace_grammar(args: Namespace) -> Report:
    text, constraint = _read_replayed_text(args), load_constraint_kwargs(args)
    trace_kwargs = {"ids": args.ids} | constraint | get_flag_kwargs(args, GENERATION_OPTIONS)
    trace_kwargs |= {"backend": args.grammar_backend, "compare": args.compare}
    trace_kwargs |= {"table": args.table, "whitespace": args.whitespace}

    def select_text(tokenizer: Tokenizer) -> str | None:
        if text is None or args.text_file is None or not text.endswith("\n"):
            return text
        whitespace = args.whitespace or DEFAULT_WHITESPACE
        grammar = compile_grammar(
            tokenizer, **constraint, backend=args.grammar_backend, whitespace=whitespace
        )
        return _trim_final_newlines(text, grammar.allows, "the constraint does not allow it")

    if args.prompt is None:
        engine_kwargs = get_engine_kwargs(args)
        engine_flags = {
            flag
            for flag, argparse_kwargs in ENGINE_ARGUMENTS.items()
            if argparse_kwargs["dest"] in engine_kwargs
        }
        if unused_flags := [*engine_flags - {"--tokenizer-mode", "--revision"}, *["--raw"] * args.raw]:
            raise RequestError(f"{min(unused_flags)} needs --prompt, which loads the model.")
        tokenizer = load_tokenizer(args.model, revision=args.revision, mode=args.tokenizer_mode or "auto")
        trace = trace_grammar(tokenizer, text=select_text(tokenizer), **trace_kwargs)
    else:
        with create_engine(args) as engine:
            prompt = engine.tokenizer.encode_prompt(args.prompt) if args.raw else args.prompt
            trace = trace_grammar(engine, prompt=prompt, text=select_text(engine.tokenizer), **trace_kwargs)
    return trace if args.step is None else trace.at(args.step)


def _trace_stream(args: Namespace) -> Report:
    text = _read_replayed_text(args)
    capture = None if args.chunks is None else read_input_file(args.chunks, MAX_FILE_BYTES)
    chunks = None if capture is None else parse_capture(capture)
    tokenizer, ids, stops = load_tokenizer(args.model, mode=args.tokenizer_mode), args.ids, args.stop
    if capture is not None and is_event_stream(capture) and ids is None and text is None:
        ids, matched_stops = read_captured_ids(capture, tokenizer.table)
        stops = stops or (matched_stops if ids else [])
    if text is not None and args.text_file is not None and chunks is not None:
        expected_newlines = _get_final_newlines("".join(chunks))
        text = _trim_final_newlines(
            text,
            lambda candidate: _get_final_newlines(candidate) == expected_newlines,
            "the chunks do not end with it",
        )
    return trace_stream(
        tokenizer,
        ids,
        text=text,
        chunks=chunks,
        stop=stops,
        include_stop=args.include_stop,
    )


def _read_replayed_text(args: Namespace) -> str | None:
    if args.text_file is None:
        return None if args.text is None else str(args.text)
    return read_input_file(args.text_file, MAX_TEXT_BYTES, newline="")


def _get_final_newlines(text: str) -> str:
    return text[len(text.rstrip("\r\n")) :]


def _trim_final_newlines(text: str, is_expected: Callable[[str], bool], reason: str) -> str:
    """Remove the line ending that editors and `echo` append, only if that satisfies `is_expected`."""
    candidates = dict.fromkeys([text, re.sub(r"\r?\n\Z", "", text), text.rstrip("\r\n")])
    selected = next(filter(is_expected, candidates), text) if len(candidates) > 1 else text
    if selected != text:
        print(f"tokenglass: the final line ending of --text-file is not traced: {reason}.", file=sys.stderr)
    return selected


def _parse_ids(text: str) -> list[int]:
    try:
        return [int(item) for item in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise ArgumentTypeError("expected integers separated by commas or spaces") from None


def _parse_whitespace(text: str) -> Whitespace:
    if not (text == "any" or text.isdecimal()):
        raise ArgumentTypeError("expected a non-negative integer or `any`")
    return Whitespace(None if text == "any" else int(text))
