"""Measurements of each bug and its fixes over many inputs."""

import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import log
from statistics import mean
from typing import Any

import pandas as pd

from toolkit.engine.engine import Engine
from toolkit.engine.overrides import Seams
from toolkit.errors import GrammarError
from toolkit.faults.streaming import fixed_count, matching_suffix, no_hold_back, replay
from toolkit.faults.versions import GRAMMAR, LOGPROBS
from toolkit.grammar import compile_grammar
from toolkit.output.logprobs import DescribeToken, TopLogprobs
from toolkit.output.records import Chunk
from toolkit.tokens import Tokenizer
from toolkit.tokens.table import TokenKind, TokenTable

BACKENDS = ("xgrammar", "llguidance")
EMOJI = "🦜"

SamplerRow = tuple[int, float, TopLogprobs]  # sampled token id, its logprob, top logprobs


def compare_tables(engine: Engine, request: Mapping[str, Any], replies: int = 8) -> pd.DataFrame:
    """For each grammar table and backend: the validity of `replies` samples, and what the bitmask allows.

    >>> import toolkit as tk
    >>> request = {"messages": "Is rain wet?", "choices": ["yes", "no"]}
    >>> with tk.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", progress=False) as engine:
    ...     compare_tables(engine, request, replies=1).loc["Tokenglass", "valid share"].tolist()
    [1, 1]
    """
    results = {}
    for version, seams in GRAMMAR.items():
        hooked_engine = engine.with_seams(seams)
        for backend in BACKENDS:
            requests = [{**request, "grammar_backend": backend, "seed": seed} for seed in range(replies)]
            outputs = hooked_engine.run([hooked_engine.prepare_chat(**options) for options in requests])
            results[version, backend] = {
                "valid share": mean(reply.finish_reason == "stop" for reply in outputs),
                "tokens spent": mean(len(reply.tokens) for reply in outputs),
                f"can write {EMOJI}": _can_generate(hooked_engine, EMOJI, backend),
                "control tokens in strings": _count_control_tokens_in_strings(
                    engine.tokenizer, seams, backend
                ),
            }
    return pd.DataFrame.from_dict(results, orient="index")


def _can_generate(engine: Engine, text: str, backend: str) -> bool:
    options: dict[str, Any] = {"choices": [text], "grammar_backend": backend}
    try:
        return engine.chat("Say it.", **options).text == text
    except GrammarError:  # the bitmask allows no first token
        return False


def _count_control_tokens_in_strings(tokenizer: Tokenizer, seams: Seams, backend: str) -> int:
    table = seams.grammar_table(tokenizer) if seams.grammar_table else tokenizer.table
    matcher = compile_grammar(
        tokenizer, json_schema={"type": "string"}, table=table, backend=backend
    ).matcher()
    matcher.accept_token(table.rows.index(b'"'))
    return sum(map(matcher.is_token_allowed, tokenizer.table.control_names))


def random_rows(
    tokenizer: Tokenizer, count: int, *, top: int = 5, edge_case_rate: float = 0.1, seed: int = 0
) -> list[SamplerRow]:
    """Synthetic sampler rows. `edge_case_rate` is the probability of a control or partial token."""
    table, rng = tokenizer.table, random.Random(seed)
    partial_ids = [id for id, row in enumerate(table.rows) if not _is_valid_utf8(row)]
    text_ids = [id for id, row in enumerate(table.rows) if row and _is_valid_utf8(row)]
    pools = [
        pool for pool in (list(table.control_names), partial_ids) if pool
    ]  # a vocabulary may lack either
    pools, weights = [*pools, text_ids], [*[edge_case_rate / len(pools) for _ in pools], 1 - edge_case_rate]
    rows: list[SamplerRow] = []
    while len(rows) < count:
        ids = [rng.choice(pool) for pool in rng.choices(pools, weights, k=top)]
        if len(set(ids)) == top:
            probabilities = [0.5**rank for rank in range(1, top + 1)]
            top_logprobs = [
                (id, log(probability)) for id, probability in zip(ids, probabilities, strict=True)
            ]
            rows.append((*rng.choices(top_logprobs, probabilities)[0], top_logprobs))
    return rows


def compare_formatters(table: TokenTable, rows: Sequence[SamplerRow]) -> pd.DataFrame:
    """For each logprob formatter, how many rows have each kind of fault.

    >>> from toolkit.tokens.packaged import packaged_tokenizer
    >>> eos_row = (2, 0.0, [(2, 0.0)])
    >>> compare_formatters(packaged_tokenizer("tekken").table, [eos_row])["crashes"].to_dict()
    {'0.8.5': 1, '0.9.0': 0, '0.10.0': 0, 'Tokenglass': 0}
    """
    columns = ["crashes", "missing entries", "wrong names", "wrong values", "wrong bytes"]
    results = {}
    for version, seams in LOGPROBS.items():
        faults = Counter(
            fault for row in rows for fault in set(_find_faults(seams.describe_token, table, row))
        )
        results[version] = [faults[column] for column in columns]
    return pd.DataFrame.from_dict(results, orient="index", columns=columns)


def _find_faults(formatter: DescribeToken, table: TokenTable, row: SamplerRow) -> Iterator[str]:
    try:
        token = formatter(table, *row)
    except (KeyError, AttributeError):
        yield "crashes"
        return
    id, logprob, top = row
    logprobs = {id: logprob, **dict(top)}
    # A client sees no ids, so it attributes each logprob to the token that the entry names.
    logprobs_by_name = {table.name(other): value for other, value in logprobs.items()}
    if len(token.top) < len(top):
        yield "missing entries"
    for entry in (token, *token.top):
        # A partial character has no canonical name, so only its bytes are checked.
        if entry.name != table.name(entry.id) and _is_valid_utf8(table.rows[entry.id]):
            yield "wrong names"
        if entry.logprob != logprobs_by_name.get(entry.name, logprobs[entry.id]):
            yield "wrong values"
        if entry.bytes != table.rows[entry.id]:
            yield "wrong bytes"


def _is_valid_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def compare_hold_backs(
    tokenizer: Tokenizer, replies: Sequence[Sequence[int]], stop: str | Sequence[str]
) -> pd.DataFrame:
    """For each hold-back policy: split tokens, bytes leaked past the stop string, and mean delay.

    >>> import toolkit as tk
    >>> tokenizer = tk.load_tokenizer("openai-community/gpt2")
    >>> compare_hold_backs(tokenizer, [tokenizer.encode("one two three")], "two")["leaked bytes"].tolist()
    [0, 3, 9, 0, 0, 0]
    """
    stop = [stop] if isinstance(stop, str) else stop
    stop_ids = {id for id in map(tokenizer.marker_id, stop) if id is not None}
    methods: dict[str, dict[str, Any]] = {
        "fixed hold-back (0.8.5)": {"hold_back": fixed_count, "stop": stop},
        "0.8.5, include_stop_str_in_output": {"hold_back": fixed_count, "stop": stop, "include_stop": True},
        "0.8.5, stop_token_ids": {"hold_back": fixed_count, "stop_ids": stop_ids},
        "no hold-back": {"hold_back": no_hold_back, "stop": stop},
        "matching suffix": {"hold_back": matching_suffix, "stop": stop},
        "whole tokens (Tokenglass)": {"stop": stop},
    }
    results = {}
    for name, options in methods.items():
        runs = [
            _measure_stream(tokenizer.table, ids, stop, replay(tokenizer.table, ids, **options))
            for ids in replies
        ]
        total = pd.DataFrame(runs).sum().to_dict()
        delay = total.pop("delayed byte steps") / max(total.pop("emitted bytes"), 1)
        results[name] = total | {"delay in steps": round(delay, 2)}
    return pd.DataFrame.from_dict(results, orient="index")


def _measure_stream(
    table: TokenTable, ids: Sequence[int], stop: Sequence[str], chunks: list[Chunk]
) -> dict[str, int]:
    """Offsets are in bytes, so that chunk and token boundaries are comparable."""
    emitted_ends = list(accumulate(len(chunk.text.encode()) for chunk in chunks))
    token_ends = list(accumulate(len(table.rows[id]) for id in ids))
    text = b"".join(table.rows[id] for id in ids)
    expected_length = (
        min(len(text.partition(stop_string.encode())[0]) for stop_string in stop) if stop else len(text)
    )
    split_token_indices = {
        bisect_left(token_ends, end)
        for end in set(emitted_ends) - set(token_ends)
        if 0 < end < expected_length
    }
    return {
        "split tags": sum(table.kinds[ids[step]] is TokenKind.ADDED for step in split_token_indices),
        "split tokens": len(split_token_indices),
        "leaked bytes": max(emitted_ends[-1] - expected_length, 0),
        "delayed byte steps": sum(
            min(generated, emitted_ends[-1]) - emitted
            for generated, emitted in zip(token_ends, emitted_ends, strict=False)
        ),
        "emitted bytes": emitted_ends[-1],
    }
