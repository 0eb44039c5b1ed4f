"""Work is counted, not timed: Python lines run, and bytes allocated (which detects repeated copying)."""

import sys
import tracemalloc

import pytest

from tests.output.support import PLAIN, create_table
from tests.output.test_parser import REASONING_AND_TOOLS
from toolkit.output.logprobs import describe_token
from toolkit.output.stream import ReplyStream
from toolkit.tokens.formats.catalog import GEMMA4, LLAMA_PYTHONIC, QWEN_XML
from toolkit.tokens.layout import Layout

CALL_PREFIX = '<tool_call>{"name": "f", "arguments": {"a": '
XML, PYTHONIC, GEMMA = (Layout(calling=calling) for calling in (QWEN_XML, LLAMA_PYTHONIC, GEMMA4))
XML_PREFIX = "<tool_call>\n<function=f>\n<parameter=a>\n"
CASES = {
    "plain": (PLAIN, [], "", "word "),
    "repeated partial stop string": (PLAIN, ["a" * 20 + "b"], "", "aa"),
    "repeated partial character": (PLAIN, ["x"], b"\xe4", b"\xb8\x80\xe4"),
    "invalid bytes": (PLAIN, [], "", b"\xe4"),
    "control tokens": (PLAIN, ["ab"], "a", b""),
    "reasoning": (REASONING_AND_TOOLS, ["x"], "<think>", "</thi"),
    "whitespace": (REASONING_AND_TOOLS, ["x"], "A", "    "),
    "unterminated name": (REASONING_AND_TOOLS, [], '<tool_call>{"name": "', "name"),
    "long arguments": (REASONING_AND_TOOLS, [], CALL_PREFIX + '"', 'a\\"b'),
    "deep arguments": (REASONING_AND_TOOLS, [], CALL_PREFIX, '{"a": '),
    "many calls": (REASONING_AND_TOOLS, [], "", CALL_PREFIX + "1}}</tool_call>"),
    "whitespace in a header": (REASONING_AND_TOOLS, [], "<tool_call>", "  "),
    "triggers in reasoning": (REASONING_AND_TOOLS, [], "<think>", "<tool_call>{"),
    "long call in reasoning": (REASONING_AND_TOOLS, [], "<think>" + CALL_PREFIX + '"', 'a\\"b'),
    "raw string": (XML, [], XML_PREFIX, 'a"\n</para'),
    "raw number": (XML, [], XML_PREFIX, "11"),
    "raw whitespace": (XML, [], XML_PREFIX, "\n "),
    "many parameters": (XML, [], XML_PREFIX, "[1]\n</parameter>\n<parameter=a>\n"),
    "deep Python literal": (PYTHONIC, [], "[f(a=", "['\\'', "),
    "unquoted key": (GEMMA, [], "<|tool_call>call:f{", "key"),
}


def measure_work(layout, stop, first, repeated, length):
    table, _ = create_table(first, repeated)
    detokenizer = ReplyStream(table, layout, stop=stop)
    tokens = [describe_token(table, token_id) for token_id in [0] + [1] * length]
    line_count = allocated_bytes = 0

    def count_line(frame, event, argument):
        nonlocal line_count
        line_count += 1
        return count_line

    previous_tracer = sys.gettrace()
    tracemalloc.start()
    sys.settrace(count_line)
    try:
        for token in tokens:
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            detokenizer.push(token)
            detokenizer.take()
            allocated_bytes += tracemalloc.get_traced_memory()[1] - before
        detokenizer.finish()
    finally:
        sys.settrace(previous_tracer)
        tracemalloc.stop()
    return line_count, allocated_bytes


@pytest.mark.parametrize("name", CASES)
def test_work_is_linear_in_token_count(name):
    measure_work(*CASES[name], 1)  # compiles the patterns
    short, long = measure_work(*CASES[name], 150), measure_work(*CASES[name], 1500)
    assert long[0] < 11 * short[0]
    assert long[1] < 13 * short[1]
