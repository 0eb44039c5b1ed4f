"""tokenglass serve MODEL

It also accepts those flags of `vllm serve` that have an equivalent here.
"""

import argparse
import gc
import os
import signal
import sys
import time
from typing import TYPE_CHECKING, Any

from toolkit.commands.arguments import ENGINE_ARGUMENTS, Flags, get_engine_kwargs
from toolkit.commands.garbage_collection import freeze_new_objects
from toolkit.errors import RequestError
from toolkit.escape import escape_control_characters
from toolkit.server.limits import DRAIN_SECONDS, MAX_QUEUE

if TYPE_CHECKING:
    from toolkit.tokens import Tokenizer

# A signal does not interrupt a sleep if it arrives just before it, or on another thread.
SIGNAL_POLL_SECONDS = 0.5

REASONING_PARSERS = {
    "auto": "auto",
    "none": "none",
    "think": "think",
    "deepseek_r1": "think",
    "qwen3": "think",
}
# vLLM's parser name: the tool-call format
TOOL_CALL_PARSERS = {
    "hermes": "qwen3-hermes",
    "qwen3_xml": "qwen3-xml",
    "qwen3_coder": "qwen3-xml",
    "llama3_json": "llama",
    "llama4_pythonic": "llama",
    "pythonic": "llama",
    "mistral": "mistral",
    "gemma4": "gemma4",
    "openai": "gpt-oss",
    "glm45": "glm",
    "glm47": "glm",
    "deepseek_v3": "deepseek",
    "deepseek_v31": "deepseek",
    "deepseek_v32": "deepseek",
    "kimi_k2": "kimi",
}

SERVER_ARGUMENTS: Flags = {
    "--host": {"default": "127.0.0.1", "help": "default: 127.0.0.1, which only this machine can reach"},
    "--port": {"type": int, "default": 8000, "help": "default: 8000; 0 selects a free port"},
    "--api-key": {
        "action": "append",
        "help": "required except for /health; once for each client; default: $TOKENGLASS_API_KEY's lines",
    },
    "--served-model-name": {"nargs": "+", "action": "extend", "metavar": "NAME", "help": "default: MODEL"},
    "--max-queue": {
        "type": int,
        "default": MAX_QUEUE,
        "help": f"sequences in progress; default: {MAX_QUEUE}",
    },
    "--drain-seconds": {
        "type": float,
        "default": DRAIN_SECONDS,
        "help": f"after SIGTERM; default: {DRAIN_SECONDS}",
    },
    "--reasoning-parser": {
        "choices": REASONING_PARSERS,
        "help": "default: auto, detected from the chat template",
    },
}
VLLM_ARGUMENTS: Flags = {
    "--config-format": {"choices": ["auto", "hf", "mistral"], "help": "sets --checkpoint-format"},
    "--load-format": {
        "choices": ["auto", "hf", "safetensors", "mistral"],
        "help": "sets --checkpoint-format",
    },
    "--enable-reasoning": {"action": "store_true", "help": "means --reasoning-parser think"},
    "--enable-reasoning-parser": {"action": "store_true", "help": "the same as --enable-reasoning"},
    "--tool-call-parser": {
        "choices": TOOL_CALL_PARSERS,
        "help": "reject a model with another tool-call format",
    },
    "--enable-auto-tool-choice": {"action": "store_true", "help": "always on"},
    "--limit-mm-per-prompt": {"metavar": "LIMITS", "help": "the limit is always 0: only text is served"},
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="a hub id or a directory")
    parser.add_argument("--model", help="the same as MODEL")
    groups = {"server": SERVER_ARGUMENTS, "engine": ENGINE_ARGUMENTS, "as in vLLM": VLLM_ARGUMENTS}
    for title, arguments in groups.items():
        group = parser.add_argument_group(title)
        for flag, keywords in arguments.items():
            group.add_argument(flag, **keywords)
            if (underscored := "--" + flag[2:].replace("-", "_")) != flag:  # vLLM accepts both
                group.add_argument(underscored, **keywords).help = argparse.SUPPRESS


def build_serve_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `serve`."""
    models = {args.positional_model, args.model} - {None}
    if len(models) != 1:
        raise RequestError("Specify one model to serve, as in: tokenglass serve MODEL.")
    load_format = "hf" if args.load_format == "safetensors" else args.load_format
    formats = {args.checkpoint_format, args.config_format, load_format} - {None, "auto"}
    if len(formats) > 1:
        raise RequestError("The config and the weights must be in one format, hf or mistral.")
    enable_reasoning = args.enable_reasoning or args.enable_reasoning_parser
    if enable_reasoning and args.reasoning_parser == "none":
        raise RequestError("--enable-reasoning conflicts with --reasoning-parser none.")
    key_lines = os.environ.get("TOKENGLASS_API_KEY")
    return get_engine_kwargs(args) | {
        "model": models.pop(),
        "checkpoint_format": formats.pop() if formats else "auto",
        "host": args.host,
        "port": args.port,
        "api_key": args.api_key or (None if key_lines is None else key_lines.split("\n")),
        "names": args.served_model_name or (),
        "reasoning_parser": REASONING_PARSERS[
            args.reasoning_parser or ("think" if enable_reasoning else "auto")
        ],
        "max_queue": args.max_queue,
        "drain_seconds": args.drain_seconds,
    }


def check_tool_call_parser(name: str, tokenizer: "Tokenizer") -> None:
    from toolkit.tokens.dialect import detect_layout

    call_format = detect_layout(tokenizer, [], tools=True).calling
    if call_format is None or call_format.name != TOOL_CALL_PARSERS[name]:
        raise RequestError(f"This model's tool-call format is not {name}; omit --tool-call-parser.")


def run(args: argparse.Namespace) -> int:
    serve_kwargs = build_serve_kwargs(args)
    if args.limit_mm_per_prompt is not None:
        print_status(
            "This server takes text only: whatever --limit-mm-per-prompt allows, an image gets HTTP 400."
        )
    with freeze_new_objects():  # not around loading, whose garbage may hold tensors
        from toolkit.server.launcher import serve  # which imports torch: too slow for --help

    with serve(**serve_kwargs) as server:
        if args.tool_call_parser:
            check_tool_call_parser(args.tool_call_parser, server.engine.tokenizer)
        gc.freeze()  # or each full collection would pause every sequence to traverse the libraries' objects
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            print_status(f"Serving {server.engine.name} at {server.url}")
            while True:
                time.sleep(SIGNAL_POLL_SECONDS)
        except KeyboardInterrupt:
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, signal.SIG_DFL)
            print_status("Finishing the requests in progress; a second signal aborts them.")
    return 0


def print_status(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr, flush=True)
