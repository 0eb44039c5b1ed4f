"""Every case of data/cases/field-reports.jsonl, through the Python API. Each test is named after its case."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jsonschema
import mistral_common
import numpy as np
import pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

import toolkit as tk
from tests.engine.scripted import chat_streamed_and_unstreamed, create_scripted_engine
from tests.support import FIELD_CASES
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError

SITE_PACKAGES = Path(mistral_common.__file__).parent.parent


def get_case_id(test_name):
    return test_name.removeprefix("test_").replace("_", "-")


@pytest.fixture
def case_input(request):
    return FIELD_CASES[get_case_id(request.node.originalname)]["input"]


def build_options(body, **overrides):
    """Convert an HTTP request body to keyword arguments of the Python API."""
    options = {k: v for k, v in body.items() if k not in ("stream", "tokenizer", "scripted_output", "needs")}
    options["choices"] = options.pop("guided_choice", None)
    if "response_format" in options:
        options["json_schema"] = options.pop("response_format")["json_schema"]["schema"]
    if options.get("logprobs") is True:
        options["logprobs"] = options.pop("top_logprobs", 0)
    return options | overrides


def run_chat_request(engine, case_input, **overrides):
    return chat_streamed_and_unstreamed(engine, **build_options(case_input["body"], **overrides))


def load_case_tokenizer(case_input, **tokenizer_kwargs):
    source = case_input["tokenizer"]
    return tk.load_tokenizer(
        SITE_PACKAGES / source if source.startswith("mistral_common") else source, **tokenizer_kwargs
    )


def replay_output_ids(case_input):
    with create_scripted_engine(load_case_tokenizer(case_input), case_input["output_ids"]) as engine:
        request = engine.prepare(
            case_input.get("prompt_ids", [1]), stop=case_input.get("stop"), temperature=0
        )
        reply, chunks = engine.run([request])[0], list(engine.chunks(request))
    assert "".join(chunk.text for chunk in chunks) == reply.text
    return reply


def join_token_bytes(reply):
    return b"".join(token.bytes for token in reply.tokens)


def test_every_case_has_a_test():
    assert {get_case_id(name) for name in globals() if name.startswith("test_")} >= set(FIELD_CASES)


def test_split_utf8_stream(engine, case_input):
    reply, chunks = run_chat_request(engine, case_input, fast_forward=False)
    assert reply.text == run_chat_request(engine, case_input)[0].text == "a🦊b齉c"
    fox_token_ids = [1240, 1159, 1166, 1138]
    with create_scripted_engine(load_real_tokenizer("tekken"), fox_token_ids) as tekken_engine:
        _, chunks = chat_streamed_and_unstreamed(tekken_engine, "Reply.", temperature=0)
    assert (chunks[0].text, chunks[0].token_ids) == ("🦊", fox_token_ids)


def test_prompt_ends_mid_char(case_input):
    assert replay_output_ids(case_input).text == "🦊"


def test_sp_leading_space(case_input):
    assert replay_output_ids(case_input).text == " fox"


def test_byte_fallback_rewrites_past(case_input):
    assert replay_output_ids(case_input).text == "A\ufffd red"


def test_stop_across_tokens(engine, case_input):
    for fast_forward in (True, False):
        reply, _ = run_chat_request(engine, case_input, fast_forward=fast_forward)
        assert (reply.text, reply.finish_reason, reply.stop_reason) == ("one ", "stop", "two three")
        assert (
            run_chat_request(engine, case_input, fast_forward=fast_forward, stop=["four five"])[0].text
            == "one two three four"
        )


def test_stop_inside_token(case_input):
    reply = replay_output_ids(case_input)
    assert (reply.text, reply.finish_reason, reply.token_ids) == ("go nor", "stop", [2188, 24821])


def test_stop_in_reasoning(case_input):
    with create_scripted_engine(load_case_tokenizer(case_input), case_input["scripted_output"]) as engine:
        reply, _ = chat_streamed_and_unstreamed(
            engine, "Hi", stop=case_input["stop"], reasoning_parser="think", temperature=0
        )
    assert (reply.reasoning, reply.text) == ("plan. HALT later.", "Yes ")


def test_stop_holdback_logprobs(engine, case_input):
    reply, chunks = run_chat_request(engine, case_input, fast_forward=False)
    assert len(chunks) > 2
    assert all(join_token_bytes(chunk) == chunk.text.encode() for chunk in chunks)
    assert reply.tokens == run_chat_request(engine, case_input, fast_forward=False, stop=None)[0].tokens


def test_logprob_bytes_fffd(engine, case_input):
    assert list(join_token_bytes(run_chat_request(engine, case_input)[0])) == [240, 159, 166, 138]


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("fast_forward", [True, False])
def test_logprob_nonfinite_json(engine, case_input, mode, fast_forward):
    reply, _ = run_chat_request(engine, case_input, logprobs_mode=mode, fast_forward=fast_forward)
    assert reply.token_ids[-1] == 2
    assert all(-math.inf < t.logprob <= 0 for token in reply.tokens for t in (token, *token.top))


def test_echo_no_prompt_logprobs(engine, case_input):
    reply = engine.generate(case_input["body"]["prompt"], max_tokens=1, logprobs=1, prompt_logprobs=1)
    first, *rest = [token.logprob for token in reply.prompt_tokens + reply.tokens]
    assert (first, len(rest)) == (None, len(reply.prompt_ids))
    assert all(map(math.isfinite, rest))


def test_parser_drops_logprobs(engine, case_input):
    reply, chunks = run_chat_request(engine, case_input)
    assert reply.finish_reason == "tool_calls"
    assert [t.logprob for chunk in chunks for t in chunk.tokens] == [t.logprob for t in reply.tokens]
    assert all(token.logprob <= 0 for token in reply.tokens)


def test_endless_whitespace(engine, case_input):
    reply, _ = run_chat_request(engine, case_input, logit_bias={engine.tokenizer.encode(" ")[0]: 100})
    assert (reply.finish_reason, re.sub("true|false", "B", reply.text)) == ("stop", '{"ok": B}')


def test_required_undeclared(engine, case_input):
    reply, _ = run_chat_request(engine, case_input)
    assert reply.finish_reason == "length" or "k" in reply.parsed
    assert reply.text.startswith('{"k":')


def test_maxlength_breaks_escapes(case_input):
    grammar = tk.compile_grammar(load_case_tokenizer(case_input), json_schema=case_input["schema"])
    assert all(map(grammar.allows, case_input["accept"]))
    assert not any(map(grammar.allows, case_input["reject"]))


def test_keyword_ignored(engine, case_input):
    reply, _ = run_chat_request(engine, case_input)
    assert (reply.finish_reason, reply.parsed) == ("invalid", None)
    assert "uniqueItems" in reply.error
    with pytest.raises(GrammarError, match="uniqueItems"):
        run_chat_request(engine, case_input, strict=True)


def test_second_eos_in_string(case_input):
    tokenizer = load_case_tokenizer(case_input)
    prefix = tokenizer.encode(case_input["prefix"])
    options = {"json_schema": case_input["schema"], "temperature": 0, "fast_forward": False, "max_tokens": 8}
    for eos in case_input["eos_ids"]:
        config = {"eos_token_id": case_input["eos_ids"]}
        with create_scripted_engine(tokenizer, [*prefix, eos], config=config) as engine:
            assert engine.generate("a", **options).token_ids[len(prefix)] not in case_input["eos_ids"]
        script = [*prefix, *tokenizer.encode('"'), eos]
        with create_scripted_engine(tokenizer, script, config=config) as engine:
            reply = engine.generate("a", **options)
        assert (reply.token_ids, reply.parsed) == (script, "a")


def test_padded_vocab(case_input):
    with create_scripted_engine(
        load_case_tokenizer(case_input), [case_input["highest_logit_id"]], case_input["logits_width"]
    ) as engine:
        assert engine.logits([1])[0].argmax() == case_input["highest_logit_id"]
        reply = engine.generate("a", regex=case_input["regex"], logprobs=20, logprobs_mode="processed")
    assert reply.text in ("a", "b")
    assert {token.name for token in reply.tokens[0].top} == {"a", "b"}


def test_non_ascii_enum(engine, case_input):
    assert json.loads(run_chat_request(engine, case_input)[0].text)["w"] in ("žluť", "雪", "🦊")


def test_json_lands_in_reasoning(case_input):
    with create_scripted_engine(load_real_tokenizer("qwen3"), "<think>") as engine:
        reply, _ = run_chat_request(engine, case_input)
    assert (json.loads(reply.text), reply.reasoning) == ({"n": 7}, "")


def record_sequence_lengths(core, length_by_step, phase):
    length_by_step.update(
        (core.get_stats().steps, len(sequence.token_ids)) for sequence in core.scheduler.running
    )


def test_spec_crosses_reasoning_end(case_input):
    tokenizer = load_case_tokenizer(case_input)
    script = [
        token for step in case_input["scripted_steps"] for piece in step for token in tokenizer.encode(piece)
    ]
    options = {"json_schema": case_input["schema"], "reasoning_parser": "think", "temperature": 0}
    logprob_options = {"logprobs": 20, "logprobs_mode": "processed", "fast_forward": False}
    replies = []
    for drafts in (True, False):
        with create_scripted_engine(tokenizer, script, drafts=drafts) as engine:
            engine.core.proposer.weight_read_cost_tokens *= 8  # so that no draft ends for its cost
            # The prompt contains the script, so the n-gram proposer drafts past the reasoning end marker.
            request = engine.prepare([1, *script, 2, 1], **options, **logprob_options)
            engine.run([request])  # raises the proposer's estimated acceptance rate
            length_by_step = {}
            engine.core.on_phase = partial(record_sequence_lengths, engine.core, length_by_step)
            replies.append(engine.run([request])[0])
        answer_start = len(request.prompt_ids) + script.index(tokenizer.encode("{")[0])
        assert (answer_start in length_by_step.values()) != drafts, (
            "only a speculative step crosses the marker"
        )
    speculative_reply, baseline_reply = replies
    assert speculative_reply.text == '{"n": 7}'
    assert speculative_reply.tokens == baseline_reply.tokens  # the top logprobs expose each token's bitmask


def test_bad_schema_isolated(engine, case_input):
    with ThreadPoolExecutor() as pool:
        concurrent_request = pool.submit(engine.chat, "Hi", max_tokens=8, ignore_eos=True)
        with pytest.raises(GrammarError, match="strnig"):
            run_chat_request(engine, case_input)
    assert len(concurrent_request.result().tokens) == 8
    assert len(engine.chat("Hi", max_tokens=8, ignore_eos=True).tokens) == 8


def test_guided_field_ignored(engine, case_input):
    assert run_chat_request(engine, case_input)[0].text == "qz-7-vk"


def test_jump_forward_changes_answer(engine, case_input):
    schema = build_options(case_input["body"])["json_schema"]
    for fast_forward in (False, True):
        reply, _ = run_chat_request(engine, case_input, fast_forward=fast_forward)
        jsonschema.validate(json.loads(reply.text), schema)
        assert engine.tokenizer.decode(reply.token_ids[:-1]) == reply.text
    forced_ids = tk.compile_grammar(engine.tokenizer, json_schema=schema).matcher().forced_tokens()
    assert forced_ids
    for legs in range(100):
        canonical_ids = engine.tokenizer.encode(json.dumps({"animal": "cat", "legs": legs}))
        assert canonical_ids[: len(forced_ids)] == forced_ids


@pytest.mark.parametrize("fast_forward", [True, False])
def test_tool_stream_last_brace(engine, case_input, fast_forward):
    (call,) = run_chat_request(engine, case_input, fast_forward=fast_forward)[0].tool_calls
    assert json.loads(call.arguments) == {"p": {"n": 3}}


def test_format_blocks_tools(case_input):
    options = build_options(case_input, temperature=0)
    with create_scripted_engine(load_case_tokenizer(case_input), case_input["scripted_output"]) as engine:
        reply, _ = chat_streamed_and_unstreamed(engine, "Hi", **options)
    assert ([call.name for call in reply.tool_calls], reply.finish_reason) == (["ping"], "tool_calls")
    with create_scripted_engine(load_case_tokenizer(case_input), '{"a": true}') as engine:
        assert chat_streamed_and_unstreamed(engine, "Hi", **options)[0].parsed == {"a": True}


def test_double_bos(case_input):
    with create_scripted_engine(
        load_case_tokenizer(case_input, chat_template=case_input["chat_template"]), ""
    ) as engine:
        ids = engine.chat(case_input["messages"]).prompt_ids
        assert ids == engine.generate("<s>Q: Why?").prompt_ids
    assert (ids[0], ids.count(1)) == (1, 1)


def test_user_text_becomes_control(engine, case_input):
    ids = engine.prepare_chat(case_input["messages"]).prompt_ids
    assert ids.count(2) == 2
    assert case_input["messages"][0]["content"].encode() in b"".join(map(engine.tokenizer.token_bytes, ids))


def test_hf_vs_mistral_common(case_input):
    text, reference = case_input["text"], Tekkenizer.from_file(SITE_PACKAGES / case_input["tokenizer"])
    expected_ids = reference.encode(text, bos=False, eos=False)
    assert load_case_tokenizer(case_input).encode(text) == expected_ids == [1662, 1022, 1092, 1110]


@pytest.mark.parametrize("temperature", [0.9, 0])
def test_batch_dependence(engine, case_input, temperature):
    request = engine.prepare_chat(**build_options(case_input["body"], temperature=temperature))
    other_requests = [engine.prepare_chat(f"Count to {n}.", max_tokens=2 * n) for n in range(1, 8)]
    unbatched_reply = engine.run([request])[0]
    batched_reply = engine.run([*other_requests[:3], request, *other_requests[3:]])[3]
    assert unbatched_reply.token_ids == batched_reply.token_ids
    assert np.array_equal(
        [t.logprob for t in unbatched_reply.tokens], [t.logprob for t in batched_reply.tokens]
    )
