"""Each faulty hook reproduces the tables, errors, logprobs and chunks recorded from its vLLM version."""

from hashlib import sha256

import numpy as np
import pytest

from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.faults.logprobs import FORMATTERS
from toolkit.faults.recordings import CarDescription, recording
from toolkit.faults.streaming import DeltaParser, fixed_count, replay
from toolkit.faults.tables import collapsed_table, lossy_table
from toolkit.grammar import compile_grammar
from toolkit.grammar.whitespace import UNBOUNDED_WHITESPACE
from toolkit.output.records import join_chunks
from toolkit.tokens.dialect import detect_layout

TABLES = {"0.8.2": collapsed_table, "0.8.3": lossy_table}


def hash_rows(rows):
    return sha256("\n".join(row.hex() for row in rows).encode()).hexdigest()


@pytest.mark.parametrize("version", TABLES)
def test_tables_equal_recorded_tables(version):
    tekken, recorded = (
        load_real_tokenizer("tekken"),
        recording(f"grammar_table_vllm_{version}")["tekken_240911"],
    )
    rows = list(TABLES[version](tekken).rows)
    assert len(rows) == recorded["vocab"]
    assert not any(rows[recorded["table_len"] :])
    rows[1000] = b""  # the xgrammar of the recording blanks the NUL byte; today's does not
    assert hash_rows(rows[: recorded["table_len"]]) == recorded["table_sha256"]
    assert hash_rows(tekken.table.rows[1000:]) == recorded["true_sha256_from_1000"]


def test_reported_output_is_json_under_collapsed_table():
    tekken, replay = load_real_tokenizer("tekken"), recording("grammar_report_replay")
    rows, path = collapsed_table(tekken).rows, replay["without_first_line"]
    assert hash_rows(rows[:130044]) == replay["today"]["table_sha256"]
    assert tekken.decode(path["ids"]) == path["text"]
    assert b"".join(rows[token_id] for token_id in path["ids"]).decode() == path["grammar_sees"]


def convert_to_api_entry(token):
    return {"token": token.name, "logprob": token.logprob, "bytes": list(token.bytes)}


@pytest.mark.parametrize("version", FORMATTERS)
def test_logprob_entries_and_errors(version):
    table, recorded = load_real_tokenizer("tekken").table, recording(f"logprobs_vllm_{version}")
    for case in recorded["cases"]:
        (token_id, logprob), *top = zip(case["ids_sampled_first"], map(float, case["logprobs"]), strict=True)
        try:
            token = FORMATTERS[version](table, token_id, logprob, top)
        except (KeyError, AttributeError) as error:
            assert f"{type(error).__name__}: {error}" == case.get("error")
        else:
            assert {
                **convert_to_api_entry(token),
                "top_logprobs": list(map(convert_to_api_entry, token.top)),
            } == case.get("api")


@pytest.mark.parametrize("version", FORMATTERS)
def test_prompt_logprobs(version):
    recorded = recording(f"logprobs_vllm_{version}")["prompt_logprobs"]
    names = FORMATTERS[version].prompt_names(load_real_tokenizer("tekken").table, recorded["rows"])
    assert [{str(token_id): name for token_id, name in row.items()} for row in names] == recorded["result"][
        1:
    ]


@pytest.mark.parametrize("version", ["0.8.5", "0.8.5.post1"])
def test_chunks_and_parsed_fields_equal_recording(version):
    qwen, recorded = load_real_tokenizer("qwen3"), recording(f"stream_vllm_{version}")
    layout = detect_layout(qwen, recorded["prompt_ids"])
    for case in recorded["cases"]:
        for run in case["runs"]:
            options = {
                "stop": run["params"].get("stop", ()),
                "include_stop": run["params"].get("include_stop_str_in_output", False),
                "stop_ids": run["params"].get("stop_token_ids", ()),
                "hold_back": fixed_count,
            }
            chunks = replay(qwen.table, case["ids"], **options)
            assert [chunk.text for chunk in chunks] == run["chunks_per_token"]
            reply = join_chunks(
                replay(qwen.table, case["ids"], layout, reasoning_parser=DeltaParser, **options)
            )
            assert {"reasoning": reply.reasoning, "content": reply.text} == run["deepseek_r1_parser"]


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_grammar_accepts_reported_output_only_with_collapsed_table(backend):
    tekken, ids = (
        load_real_tokenizer("tekken"),
        recording("grammar_report_replay")["without_first_line"]["ids"],
    )
    options = {"json_schema": CarDescription, "whitespace": UNBOUNDED_WHITESPACE, "backend": backend}
    faulty = compile_grammar(tekken, table=collapsed_table(tekken), **options).matcher()
    for token_id in ids:
        faulty.accept_token(token_id)
    correct = compile_grammar(tekken, **options).matcher()
    with pytest.raises(GrammarError):
        for token_id in ids:
            correct.accept_token(token_id)


@pytest.mark.parametrize("version", TABLES)
def test_masks_of_the_first_key_and_of_the_choices(version):
    """Other masks depend on xgrammar's version; these follow from the table alone."""
    tekken, recorded = (
        load_real_tokenizer("tekken"),
        recording(f"grammar_table_vllm_{version}")["tekken_240911"],
    )

    def list_allowed_ids(prefix, **constraint):
        table = TABLES[version](tekken)
        matcher = compile_grammar(tekken, table=table, backend="xgrammar", **constraint).matcher()
        for token_id in prefix:
            matcher.accept_token(token_id)
        mask = np.zeros(len(table) // 32, np.int32)
        matcher.fill_bitmask(mask)
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    for mask in recorded["masks"][2:4]:
        assert list_allowed_ids(mask["prefix_ids"], json_schema=CarDescription) == mask["allowed"]
    assert list_allowed_ids([], choices=["positive", "negative"]) == [
        row["id"] for row in recorded["choice_first_step"]
    ]
