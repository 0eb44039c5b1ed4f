"""`tokenglass diff A B`"""

import argparse
from pathlib import Path
from typing import Any

from toolkit.commands.json_text import parse_json_text
from toolkit.commands.reports import add_report_arguments, output_report
from toolkit.errors import RequestError
from toolkit.instruments.diff import diff_tokenizers
from toolkit.instruments.input_limits import MAX_JSON_FILE_BYTES, read_input_file
from toolkit.tokens import load_tokenizer
from toolkit.tokens.loading import MODES

_TEMPLATE_FLAGS = ("add_generation_prompt", "continue_final_message")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the reference: a hub id, a directory or a tokenizer file")
    parser.add_argument("b", metavar="B", help="the same, or a JSON list of each id's bytes in hex")
    for side in "ab":
        parser.add_argument(
            f"--mode-{side}", choices=MODES, help=f"which of {side.upper()}'s tokenizers to use"
        )
    append_to_texts: dict[str, Any] = {"dest": "texts", "action": "append"}
    parser.add_argument(
        "--text", metavar="TEXT", help="a text to compare on; may be repeated", **append_to_texts
    )
    parser.add_argument(
        "--file", metavar="FILE", type=Path, help="a file with one text per line", **append_to_texts
    )
    parser.add_argument(
        "--chat", metavar="FILE", help='JSON: a list of messages, or {"messages", "tools", "prompt_ids"}'
    )
    add_report_arguments(parser)


def run(args: argparse.Namespace) -> int:
    chat = {} if args.chat is None else _read_chat(args.chat)
    a, b = (
        load_tokenizer(source, mode=mode) if mode else source
        for source, mode in ((args.a, args.mode_a), (args.b, args.mode_b))
    )
    return output_report(diff_tokenizers(a, b, texts=args.texts, **chat), args)


def _read_chat(path: str) -> dict[str, Any]:
    """Read the fields that determine the prompt. The file may be a complete request body."""
    body = parse_json_text(read_input_file(path, MAX_JSON_FILE_BYTES), path)
    if isinstance(body, list):
        return {"messages": body}
    if not isinstance(body, dict) or not body.get("messages"):
        raise RequestError(f'{path} must contain a list of messages, or an object with "messages".')
    chat = {key: body.get(key) for key in ("messages", "tools", "prompt_ids", "chat_template_kwargs")}
    template_flags = {key: body[key] for key in _TEMPLATE_FLAGS if body.get(key) is not None}
    if isinstance(chat["chat_template_kwargs"], dict | None):  # diff_tokenizers rejects other types
        chat["chat_template_kwargs"] = template_flags | (chat["chat_template_kwargs"] or {})
    return chat
