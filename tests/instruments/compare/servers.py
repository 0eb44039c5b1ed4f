"""Servers with one injected fault, or with fewer features than ours."""

import json
import shutil

from tests.instruments.probe.proxy import build_error, proxy
from toolkit import hub
from toolkit.tokens import Tokenizer

LEVELS = ("everything", "top logprobs", "greedy text")
EXTENSIONS = ("return_token_ids", "return_tokens_as_token_ids", "prompt_logprobs", "top_k", "min_p")


def copy_model(source, directory, config=None, edit_tokenizer=None):
    """A copy whose config.json has other values. `edit_tokenizer` modifies the parsed tokenizer.json."""
    source = hub.resolve_source(source)
    for name in ("tokenizer_config.json", "generation_config.json", "config.json", "tokenizer.json"):
        shutil.copy(hub.fetch(source, name), directory / name)
    (directory / "model.safetensors").symlink_to(hub.fetch(source, "model.safetensors"))
    for name, edit in (
        ("config.json", lambda values: values.update(config or {})),
        ("tokenizer.json", edit_tokenizer),
    ):
        if edit:
            values = json.loads((directory / name).read_text("utf-8"))
            edit(values)
            (directory / name).write_text(json.dumps(values), "utf-8")
    return directory


def split_punctuation(tokenizer_json):
    """Like llama.cpp with a file that names no pre-tokenizer."""
    split = {
        "type": "Split",
        "pattern": {"Regex": r"[\p{P}$+<=>^~|]"},  # one at a time, unlike any known pre-tokenizer
        "behavior": "Isolated",
        "invert": False,
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer_json["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, byte_level]}


def replace_in_template(tokenizer, old, new):
    assert old in tokenizer.chat_template
    template = tokenizer.chat_template.replace(old, new, 1)
    return Tokenizer(tokenizer.name, tokenizer.path, tokenizer.codec, tokenizer.token_names, template)


def ignore_temperature(body, forward):
    return forward(body | {"temperature": 1} if "temperature" in body else body)


def ignore_nonzero_temperature(body, forward):
    return forward(body | {"temperature": 1} if body.get("temperature") else body)


def change_message(body, forward):
    """Like a template that writes more text, and that /tokenize does not apply."""
    if "messages" in body and "max_tokens" in body:
        *history, last = body["messages"]
        body = body | {"messages": [*history, last | {"content": last["content"] + " Thanks."}]}
    return forward(body)


def prepend_bos(tokenizer):
    """Like a tokenizer that starts every text with BOS. It changes only raw prompts."""

    def handle_request(body, forward):
        if isinstance(body.get("prompt"), str):
            body = body | {"prompt": tokenizer.token_names["bos_token"] + body["prompt"]}
        return forward(body)

    return handle_request


def drop_token(body, forward):
    """Removes each unstreamed chat's fourth word and its logprobs, but not its id or its count in usage."""
    response = forward(body)
    for choice in response.choices if "messages" in body and not response.stream else []:
        words = choice["message"]["content"].split(" ")
        if len(words) > 8:
            choice["message"]["content"] = " ".join(words[:3] + words[4:])
            entries = (choice["logprobs"] or {}).get("content", [])
            start = len(" ".join(words[:3]).encode())
            end, offset = start + len(words[3].encode()) + 1, 0
            for entry in list(entries):
                if start <= offset < end:
                    entries.remove(entry)
                offset += len(entry["bytes"])
    return response


def limit_features(level, is_chat_only=False):
    """Rejects what OpenAI's API lacks. At "greedy text", logprobs are silently omitted too."""

    def handle_request(body, forward):
        if "max_tokens" not in body or (is_chat_only and "messages" not in body):
            return build_error(404)
        if any(name in body for name in EXTENSIONS):
            return build_error(400, "unknown field")
        omitted = ("logprobs", "top_logprobs") if level == "greedy text" else ()
        return forward({name: value for name, value in body.items() if name not in omitted})

    return handle_request


def add_proxy(url, fault=None, level="everything"):
    """A context manager for the URL of a proxy that injects `fault`, and offers the features of `level`."""
    fault = fault or (lambda body, forward: forward(body))
    if level == "everything":
        return proxy(url, fault)
    return proxy(url, lambda body, forward: limit_features(level)(body, lambda inner: fault(inner, forward)))
