"""`tokenglass demo`: constrained generation, batch throughput, and three injected faults."""

import time
from argparse import ArgumentParser, Namespace
from typing import Any

from toolkit.bench.workloads import DEMO_MODEL, PERSON, extract
from toolkit.commands.arguments import add_engine_arguments, create_engine
from toolkit.escape import escape_control_characters
from toolkit.faults.recordings import CAR_REQUEST
from toolkit.instruments.token_view import truncate_text

BATCH_SIZE = 32
# A reasoning model would otherwise spend max_tokens on reasoning.
NO_REASONING_OPTIONS: dict[str, Any] = {"thinking_budget": 0}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=DEMO_MODEL, help="a hub id or a directory")
    add_engine_arguments(parser)


def run(args: Namespace) -> int:
    from toolkit.faults.summary import three_bugs

    with create_engine(args) as engine:
        print(f"{engine.name} on the {engine.backend} backend\n\n> {CAR_REQUEST['messages']}")
        for last_chunk in engine.stream(**CAR_REQUEST, **NO_REASONING_OPTIONS, max_tokens=512):
            print(escape_control_characters(last_chunk.text), end="", flush=True)
        print(f"\n{last_chunk.parsed!r}\n\nExtracting {BATCH_SIZE} records, such as:")

        start_time = time.perf_counter()
        conversations = [extract(index).messages for index in range(BATCH_SIZE)]
        replies = engine.chat_batch(
            conversations, **NO_REASONING_OPTIONS, json_schema=PERSON, temperature=0, max_tokens=160
        )
        elapsed_seconds = time.perf_counter() - start_time
        tokens = [token for reply in replies for token in reply.tokens]
        num_valid = sum(reply.parsed is not None for reply in replies)
        forced_fraction = sum(token.forced for token in tokens) / len(tokens)
        print(escape_control_characters(replies[0].text))
        print(
            f"{num_valid} of {BATCH_SIZE} valid, at {BATCH_SIZE / elapsed_seconds:.1f} requests/s and "
            f"{len(tokens) / elapsed_seconds:,.0f} tokens/s. "
            f"The grammar forced {forced_fraction:.0%} of the tokens."
        )
        print("\nThree reported bugs, injected into this engine and then fixed:")
        for bug, (faulty, fixed) in three_bugs(engine).iterrows():
            print(
                escape_control_characters(
                    f"  {bug}\n    faulty  {truncate_text(faulty, 90)}\n    fixed   {fixed}"
                )
            )
    return 0 if last_chunk.parsed and num_valid == BATCH_SIZE else 1
