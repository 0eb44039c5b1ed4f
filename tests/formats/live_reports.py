"""Reports from the instruments, on inputs that fill every nested record of the saved format."""

from functools import cache

import toolkit as tk
from tests.tokens.real import load_real_tokenizer


def trace_grammar():
    schema = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
    text = '{"a": "é", "b": 4.5}'
    return tk.trace_grammar(load_real_tokenizer("smollm2"), json_schema=schema, text=text, compare=True)


def trace_stream():
    chunks = ["on", "e two", " x"]
    return tk.trace_stream(
        load_real_tokenizer("smollm2"), text="one two three", chunks=chunks, stop=["two four"]
    )


def diff_tokenizers():
    tokenizer = load_real_tokenizer("smollm2")
    rows = list(tokenizer.table.rows)
    rows[tokenizer.encode("one")[0]] = b"\xff"
    return tk.diff_tokenizers(tokenizer, rows, texts=["one two"])


def diff_chats():
    tokenizer = load_real_tokenizer("smollm2")
    messages = [{"role": "user", "content": "Hi"}]
    return tk.diff_tokenizers(tokenizer, tokenizer, texts=["a"], messages=messages, prompt_ids=[1, 2])


def audit_tokenizer():
    return tk.audit_tokenizer(load_real_tokenizer("smollm2"), only="chat")


BUILDERS = {
    "grammar-trace": trace_grammar,
    "stream-trace": trace_stream,
    "tokenizer-diff": diff_tokenizers,
    "tokenizer-diff-chat": diff_chats,
    "tokenizer-audit": audit_tokenizer,
}


@cache
def get_live_report(name):
    return BUILDERS[name]()
