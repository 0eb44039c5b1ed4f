"""Scores the parser on the fixtures of the canitoolcall package, with that package's own checks."""

import random
from dataclasses import replace
from unittest import mock

from canitoolcall.checks import case_status, run_checks
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from tests.output.support import create_table, split_bytes, stream_tokens
from toolkit.output import parsing
from toolkit.output.parser import ReplyParser
from toolkit.output.records import join_chunks
from toolkit.tokens.formats.values import is_json


def convert_reply(reply):
    """A call is unfinished if its arguments are not JSON."""
    calls = [
        ParsedToolCall(call.name, call.arguments) for call in reply.tool_calls if is_json(call.arguments)
    ]
    return ParseResult(content=reply.text, reasoning_content=reply.reasoning, tool_calls=tuple(calls))


def parse_in_chunks(text, seed, **options):
    """`parse_output`, with the text streamed through a ReplyStream in random tokens of any bytes."""
    rng = random.Random(seed)

    class ChunkedParser(ReplyParser):
        def read(self, text, is_final=False):
            size = len(text.encode())
            table, ids = create_table(
                *split_bytes(text, rng.sample(range(size), size // rng.randint(1, 6))), b""
            )
            chunks = stream_tokens(table, ids, self._layout, [1, 3, 2], stop_ids={ids[-1]})
            self.reply = replace(join_chunks(chunks), tokens=[])
            return super().read(text, is_final)

        def chunk(self, segments, tokens):
            return self.reply

    with mock.patch.object(parsing, "ReplyParser", ChunkedParser):
        return parsing.parse_output(text, **options)


def find_failures(fixture, family, num_chunkings):
    """The details of the checks that `fixture` fails under the soft-v1 rule."""
    prompt = fixture.generation_prompt
    if prompt is None:
        model = next(model for model in family.reference_models if model.repo == fixture.models[0])
        prompt = model.default_generation_prompt
    options = {"output_format": fixture.family, "tools": list(fixture.tools), "prompt": prompt}
    observation = Observation(
        nonstream=convert_reply(parsing.parse_output(fixture.raw_output, **options)),
        streams={
            f"rand:{seed}:8": convert_reply(parse_in_chunks(fixture.raw_output, seed, **options))
            for seed in range(1, num_chunkings + 1)
        },
    )
    rows = run_checks(fixture, family, observation)
    is_passed = case_status(rows) in (Status.PASS, Status.SOFT_PASS)
    return (
        []
        if is_passed
        else [f"{row.check} {row.strategy}: {row.detail}" for row in rows if row.status == Status.FAIL]
    )
