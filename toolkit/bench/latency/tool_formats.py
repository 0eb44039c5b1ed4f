"""Each tool-call format's time to render and compile tools, to fill a bitmask, and to parse a token."""

import json
from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import tokenizers

from toolkit.bench.latency.inputs import Json, create_functions, create_text, wrap_functions
from toolkit.bench.latency.measurement import Row, Settings, time_call
from toolkit.grammar.limits import MAX_TOOLS
from toolkit.grammar.output_grammar import OutputGrammar, compile_output_grammar
from toolkit.hub import read_text
from toolkit.output.logprobs import describe_token
from toolkit.output.records import Token
from toolkit.output.stream import ReplyStream
from toolkit.tokens import Tokenizer, load_tokenizer, template_probe
from toolkit.tokens.dialect import detect_layout
from toolkit.tokens.formats.detection import find_probe_call
from toolkit.tokens.formats.families import OUTPUT_FORMATS
from toolkit.tokens.layout import Layout
from toolkit.tokens.packaged import get_packaged_file, packaged_folder

# A packaged chat template for each variant of each format.
TEMPLATES = (
    "qwen3_v2", "qwen3_coder_next", "qwen3_5_nothink", "qwen3_coder_v2", "llama3_1", "lfm2_2_5_v4",
    "mistral_nemo", "mistral_medium_3_5", "gemma4", "gptoss", "glm4moe", "glm4_7",
    "deepseekv3_v2", "deepseekv3_v5", "deepseekv4_1_flash",
)  # fmt: skip
PARSE_REPEAT_COUNT = 10  # in each round
CALLED_FUNCTION = {
    "name": template_probe.TOOL_NAME,
    "description": "A tool.",
    "parameters": {
        "type": "object",
        "properties": {"x": {"type": "string"}, "y": {"type": "array", "items": {"type": "string"}}},
    },
}


def measure_tool_formats(settings: Settings) -> Iterator[Row]:
    base = _load_marker_tokenizer()
    for template in TEMPLATES:
        source = read_text(get_packaged_file(f"trl/chat_templates/{template}.jinja"))
        token_names = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
        yield from _measure_format(settings, Tokenizer(template, base.path, base.codec, token_names, source))


def _measure_format(settings: Settings, tokenizer: Tokenizer) -> Iterator[Row]:
    calling = detect_layout(tokenizer, [], tools=True).calling
    tool_count, word_count = min(settings.scale_size(128), MAX_TOOLS), settings.scale_size(400)

    def create_tools(count: int = tool_count) -> list[Json]:
        return wrap_functions([CALLED_FUNCTION, *create_functions(count - 1)])

    def compile_tools(tools: list[Json]) -> OutputGrammar:
        grammar = compile_output_grammar(
            tokenizer, Layout(None, calling), tools=tools, tool_choice="required"
        )
        assert grammar is not None
        return grammar

    def fill_bitmasks(grammar: OutputGrammar) -> None:
        matcher, bitmask = grammar.matcher(), np.empty(-(-len(tokenizer) // 32), np.int32)
        for token in short_call:
            matcher.fill_bitmask(bitmask)
            matcher.accept_token(token.id)

    def measure_parsing(tokens: list[Token]) -> float:
        """Microseconds for each streamed token, less those of a stream without markup."""
        # A difference of medians is too noisy, so this alternates the two and takes the minimum of each.
        rounds = [
            [time_call(_stream_tokens, tokenizer, layout, tokens) for layout in (grammar.layout, Layout())]
            for _ in range(PARSE_REPEAT_COUNT * settings.num_rounds)
        ]
        with_format, without_format = map(min, zip(*rounds, strict=True))
        return 1e6 * (with_format - without_format) / len(tokens)

    short_call, long_call = _encode_call(tokenizer, 3), _encode_call(tokenizer, word_count)
    grammar, measure = compile_tools(create_tools()), settings.measure_milliseconds
    yield Row(
        f"{tokenizer.name}, {tool_count:,} tools",
        "ms",
        {
            "render": measure(partial(tokenizer.encode_chat, "Hi"), create_tools),
            "compile": measure(compile_tools, create_tools),
            "compile two": measure(compile_tools, partial(create_tools, 2)),
            "bitmask": measure(fill_bitmasks, lambda: grammar) / len(short_call),
        },
    )
    values = {"short call": measure_parsing(short_call), "long call": measure_parsing(long_call)}
    yield Row(f"{tokenizer.name}, parsing", "us/token", values)


def _load_marker_tokenizer() -> Tokenizer:
    """Qwen3's vocabulary with every format's markers, since most formats' tokenizers are not packaged."""
    library = tokenizers.Tokenizer.from_file(str(packaged_folder("qwen3") / "tokenizer.json"))
    library.add_special_tokens([text for family in OUTPUT_FORMATS.values() for text in family.markers])
    with TemporaryDirectory() as directory:
        library.save(f"{directory}/tokenizer.json")
        return load_tokenizer(directory)


def _encode_call(tokenizer: Tokenizer, word_count: int) -> list[Token]:
    """A call as the chat template writes it."""
    arguments = {"x": create_text(word_count), "y": [create_text(1)]}
    messages = [template_probe.QUESTION, template_probe.build_call_message(json.dumps(arguments))]
    token_ids = tokenizer.encode_chat([*messages, template_probe.RESULT], wrap_functions([CALLED_FUNCTION]))
    turn = tokenizer.table.decode_with_names(token_ids).rpartition(template_probe.QUESTION["content"])[2]
    call = find_probe_call(turn, arguments)
    assert call is not None
    text = f" {call.text}" if f" {call.text}" in turn else call.text  # gpt-oss's header starts with a space
    return [describe_token(tokenizer.table, token_id) for token_id in tokenizer.encode_prompt(text)]


def _stream_tokens(tokenizer: Tokenizer, layout: Layout, tokens: list[Token]) -> None:
    stream = ReplyStream(tokenizer.table, layout)
    for token in tokens:
        stream.push(token)
        stream.take()
    stream.finish()
