import json
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from tests.support import SMOLLM2
from tests.tokens import reference_tokenizers
from tests.tokens.real import (
    LOSSLESS_TOKENIZERS,
    LOSSY_TOKENIZERS,
    get_real_source,
    load_real_tokenizer,
    load_with_template,
)
from toolkit.commands import main
from toolkit.errors import RequestError
from toolkit.faults.tables import collapsed_table, lossy_table
from toolkit.instruments.diff.text import align_tokens
from toolkit.tokens.table import TokenTable

CHAT = [{"role": "user", "content": "Why?"}]


def get_ids_by_cause(diff):
    return {str(group.cause): group.ids for group in diff.vocabulary.groups}


def test_reported_vllm_table_is_classified_as_collapsed_duplicates():
    tekken = load_real_tokenizer("tekken")
    diff = tk.diff_tokenizers(tekken, collapsed_table(tekken))
    expected = {"collapsed duplicates": list(range(1128, 131072)), "control seen as text": list(range(1000))}
    assert get_ids_by_cause(diff) == expected
    assert "129,944 ids from id 1128 on, through collapsed duplicates" in diff.finding
    assert get_ids_by_cause(tk.diff_tokenizers(collapsed_table(tekken).rows[:130044], tekken)) == expected
    assert not diff.ok
    assert len(diff.to_html()) < 100_000
    assert diff.to_frame().groupby("cause").size().to_dict() == {k: len(v) for k, v in expected.items()}


def test_table_after_upstream_fix_has_lossy_rows():
    tekken = load_real_tokenizer("tekken")
    diff = tk.diff_tokenizers(tekken, lossy_table(tekken), texts=["plain", "a 🦜"])
    assert {k: len(v) for k, v in get_ids_by_cause(diff).items()} == {
        "lossy UTF-8": 1435,
        "control seen as text": 1000,
    }
    assert "lossy UTF-8 at 1,435 ids" in diff.finding
    assert [(divergence.text_index, divergence.minimal) for divergence in diff.text.divergences] == [
        (1, "🦜")
    ]


def test_xgrammar_tokenizer_info_is_accepted_as_operand():
    from xgrammar import TokenizerInfo, VocabType

    tekken = load_real_tokenizer("tekken")
    vocabulary = reference_tokenizers.load_mistral_tokenizer("tekken").instruct_tokenizer.tokenizer.vocab()
    ids = {string: id for id, string in enumerate(vocabulary)}
    info = TokenizerInfo(
        sorted(ids, key=ids.get), VocabType.BYTE_FALLBACK, vocab_size=131072, stop_token_ids=2
    )
    assert tk.diff_tokenizers(tekken, info).vocabulary.ids("collapsed duplicates") == list(
        range(1128, 131072)
    )


@pytest.mark.parametrize("name", [*LOSSLESS_TOKENIZERS, *LOSSY_TOKENIZERS[:2]])
def test_correct_tables_have_no_differences(name):
    tokenizer = load_real_tokenizer(name)
    rows = tokenizer.table.rows
    for other in (tokenizer, tokenizer.table.pad_to_width(len(rows) + 64), list(rows), dict(enumerate(rows))):
        diff = tk.diff_tokenizers(tokenizer, other)
        assert diff.ok
        assert diff.finding.startswith("No difference")
        assert diff.to_records() == []


def apply_lossy_decode(row):
    return row.decode(errors="replace").encode()


def inject_fault(cause, table, rng):
    rows, index = list(table.rows), rng.randrange(1100, len(table) - 2000)
    sampled_ids = rng.sample(range(1100, len(table) - 300), 20)
    match cause:
        case "shift":
            size = rng.randint(1, 9)
            removed, inserted = (
                rows[:index] + rows[index + size :],
                [*rows[:index], *[b"<new>"] * size, *rows[index:]],
            )
            return rng.choice([removed, inserted])
        case "collapsed duplicates":
            keys = [apply_lossy_decode(row) or id for id, row in enumerate(rows)]
            ids = {key: id for id, key in enumerate(keys)}
            order = rng.choice([sorted(ids, key=ids.get), list(ids)])
            return [b"" if isinstance(key, int) else key for key in order]
        case "lossy UTF-8":
            return list(map(apply_lossy_decode, rows))
        case "prefix space":
            stripped = [row.removeprefix(b" ") for row in rows]
            return rng.choice(
                [stripped, [b" " + row if id in sampled_ids else row for id, row in enumerate(rows)]]
            )
        case "control seen as text":
            return [row or table.name(id).encode() for id, row in enumerate(rows)]
        case "missing rows":
            return rng.choice(
                [rows[:index], [b"" if id in sampled_ids else row for id, row in enumerate(rows)]]
            )
        case "extra rows":
            return [*rows, b"<new 1>", b"<new 2>"]
        case "undecoded notation":
            return [row.replace(b" ", "▁".encode()) for row in rows]
        case "moved rows":
            rows[sampled_ids[0]], rows[sampled_ids[1]] = rows[sampled_ids[1]], rows[sampled_ids[0]]
            return rows


FAULTS = ["shift", "collapsed duplicates", "lossy UTF-8", "prefix space", "control seen as text"]
FAULTS += ["missing rows", "extra rows", "undecoded notation", "moved rows"]


def assert_injected_fault_is_classified(name, cause, seed):
    tokenizer = load_real_tokenizer(name)
    rows = inject_fault(cause, tokenizer.table, random.Random(f"{name} {seed}"))
    reference_rows, padded = [*tokenizer.table.rows, *[b""] * 9], [*rows, *[b""] * len(tokenizer)]
    differing_ids = [id for id, (x, y) in enumerate(zip(reference_rows, padded, strict=False)) if x != y]
    ids_by_cause = get_ids_by_cause(tk.diff_tokenizers(tokenizer, rows, texts=[]))
    assert sorted(id for ids in ids_by_cause.values() for id in ids) == differing_ids
    if cause == "collapsed duplicates":  # a few rows are lossy but keep their id
        assert next(iter(ids_by_cause)) == cause
        assert ids_by_cause.keys() <= {cause, "lossy UTF-8"}
    else:
        assert list(ids_by_cause) == [cause]


@pytest.mark.parametrize("name", ["sentencepiece", "smollm2", "gpt2"])
@pytest.mark.parametrize("cause", FAULTS)
def test_injected_fault_is_classified(name, cause):
    for seed in range(2):
        assert_injected_fault_is_classified(name, cause, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSLESS_TOKENIZERS)
@pytest.mark.parametrize("cause", FAULTS)
def test_injected_fault_is_classified_for_all_tokenizers(name, cause):
    for seed in range(2, 5):
        assert_injected_fault_is_classified(name, cause, seed)


def test_multiple_faults_are_classified_separately():
    gpt2 = load_real_tokenizer("gpt2")
    rows = [apply_lossy_decode(row) for row in gpt2.table.rows]
    rows[5000] = b""
    del rows[40000]
    diff = tk.diff_tokenizers(gpt2, rows)
    assert list(get_ids_by_cause(diff)) == ["shift", "lossy UTF-8", "missing rows"]
    assert "a shift from id 40000 on (id n has the bytes of id n+1)" in diff.finding


def test_kinds_and_names_are_compared_if_both_operands_have_them():
    table = load_real_tokenizer("qwen3").table
    kinds = [*table.kinds[:-1], table.kinds[0]]
    other = TokenTable(table.rows, kinds, {**table.control_names, 151645: "<end>"})
    assert get_ids_by_cause(tk.diff_tokenizers(table, other)) == {
        "renamed control": [151645],
        "other kind": [151668],
    }


def test_divergences_are_located_and_minimal():
    gpt2, smollm2 = load_real_tokenizer("gpt2"), load_real_tokenizer("smollm2")

    def tokenize_with_both(text):
        return [list(map(tokenizer.token_bytes, tokenizer.encode(text))) for tokenizer in (gpt2, smollm2)]

    diff = tk.diff_tokenizers(gpt2, smollm2, texts=["the same", "the year 2024 was", "the " * 5000 + "é 77"])
    assert "different vocabularies" in diff.finding
    assert [(divergence.text_index, divergence.offset) for divergence in diff.text.divergences] == [
        (1, 8),
        (2, 20002),
    ]
    assert [(span.offset, span.a, len(span.b)) for span in diff.text.divergences[0].spans][2] == (
        8,
        [b" 2024"],
        5,
    )
    bundled = [
        divergence
        for divergence in tk.diff_tokenizers(gpt2, smollm2).text.divergences
        if divergence.text.isprintable()
    ]
    assert len(bundled) > 20
    for minimal in (divergence.minimal for divergence in diff.text.divergences + bundled):
        a, b = tokenize_with_both(minimal)
        assert a != b
        assert all(
            x == y
            for x, y in (tokenize_with_both(minimal[:i] + minimal[i + 1 :]) for i in range(len(minimal)))
        )


@settings(derandomize=True, database=None)
@given(*[st.lists(st.binary(max_size=3), max_size=8)] * 2)
def test_alignment_keeps_every_token_and_splits_only_at_shared_offsets(a, b):
    spans = list(align_tokens(a, b))
    assert [token for span in spans for token in span.a] == a
    assert [token for span in spans for token in span.b] == b
    for index, span in enumerate(spans):
        assert (
            span.offset
            == sum(len(t) for s in spans[:index] for t in s.a)
            == sum(len(t) for s in spans[:index] for t in s.b)
        )


def test_round_trip_failures_and_prefix_space_are_reported():
    diff = tk.diff_tokenizers(
        load_real_tokenizer("smollm2"), load_real_tokenizer("bert"), texts=["fine", "a Cat", "a\x04"]
    )
    failures = [
        (failure.text_index, failure.side, failure.offset, failure.back) for failure in diff.text.failed_trips
    ]
    assert failures == [(1, "b", 2, b"a cat"), (2, "a", 0, None), (2, "b", 1, b"a")]
    assert "only B adds a prefix space" in diff.finding
    assert "cannot encode" in str(diff)


def test_tokens_per_byte_by_script():
    gpt2, texts = load_real_tokenizer("gpt2"), {"Latin": "red foxes", "Cyrillic": "рыжая лиса", "Han": "狐狸"}
    diff = tk.diff_tokenizers(gpt2, gpt2, texts=list(texts.values()))
    assert diff.text.tokens_per_byte["a"] == {
        k: len(gpt2.encode(v)) / len(v.encode()) for k, v in texts.items()
    }


def test_transformers_tokenizer_is_accepted_as_operand():
    diff = tk.diff_tokenizers(
        load_real_tokenizer("smollm2"), reference_tokenizers.load_transformers_tokenizer("smollm2")
    )
    assert diff.ok
    assert diff.chat is not None


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ bos_token }}Q: {{ messages[0].content }}", None),
        ("{{ bos_token * 2 }}Q: {{ messages[0].content }}", "B has a doubled BOS"),
        ("Q: {{ messages[0].content }}\n", None),
        ("Q:\n{{ messages[0].content }}", "the templates render different text from token 2 on"),
        ("{{ raise_exception('no') }}", "B rejects the chat"),
    ],
)
def test_chat_template_differences_are_classified(template, cause):
    a, b = (
        load_with_template("llama3", "Q: {{ messages[0].content }}"),
        load_with_template("llama3", template),
    )
    diff = tk.diff_tokenizers(a, b, texts=[], messages=CHAT)
    assert diff.chat.causes == ([cause] if cause else [])
    assert diff.ok == (cause is None)
    assert (cause or "No difference") in str(diff)


def test_tools_are_passed_to_both_chat_templates():
    a, b = (
        load_real_tokenizer("smollm2"),
        load_with_template("smollm2", reference_tokenizers.read_template("qwen2_5")),
    )
    tools = [{"type": "function", "function": {"name": "ping"}}]
    chat = tk.diff_tokenizers(a, b, texts=[], messages=CHAT, tools=tools).chat
    assert (b"ping" in chat.a.text, b"ping" in chat.b.text) == (True, True)


def test_prompt_ids_reveal_double_bos_and_token_injection():
    llama3, hf_tokenizer = (
        load_real_tokenizer("llama3"),
        reference_tokenizers.load_transformers_tokenizer("llama3"),
    )

    def get_causes(text, add_bos):
        chat = [{"role": "user", "content": text}]
        rendered = hf_tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        ids = hf_tokenizer.encode(rendered, add_special_tokens=add_bos)
        return tk.diff_tokenizers(llama3, llama3, texts=[], messages=chat, prompt_ids=ids).chat.causes

    assert get_causes("Why?", False) == []
    assert get_causes("Why?", True) == ["B has a doubled BOS"]
    assert "is text on the other" in get_causes("<|eot_id|>", False)[0]


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (7, {}, "neither a tokenizer nor a table"),
        ([b"a", 7], {}, "Row 1 of the table"),
        ({10**9: b"a"}, {}, "ids must be integers"),
        ([b"a"], {"messages": CHAT}, "needs two tokenizers"),
        ([b"a"], {"texts": [b"a"]}, "must be a string"),
        (None, {"messages": CHAT}, "no chat template"),
        (None, {"messages": [{"role": "User"}], "prompt_ids": [1]}, "has the role"),
        (None, {"prompt_ids": [1]}, "requires the messages"),
    ],
)
def test_invalid_input_raises_request_error(other, options, message):
    with pytest.raises(RequestError, match=message):
        tk.diff_tokenizers(load_real_tokenizer("gpt2"), other or load_real_tokenizer("gpt2"), **options)


def test_diff_command_output_and_exit_status(tmp_path, capsys):
    reference_tokenizers.write_byte_fallback(tmp_path)
    model_directory, rows = str(tmp_path), tk.load_tokenizer(tmp_path).table.rows
    (tmp_path / "texts.txt").write_bytes("\ufeffab\r\n\r\né\r\n".encode())
    (tmp_path / "table.json").write_text(
        "\ufeff" + json.dumps([apply_lossy_decode(row).hex() for row in rows]), "utf-8"
    )
    assert main(["diff", model_directory, model_directory, "--mode-b", "hf"]) == 0
    assert capsys.readouterr().out.startswith("No difference")

    arguments = [
        "--file",
        str(tmp_path / "texts.txt"),
        "--text",
        "b",
        "--json",
        "--save",
        f"{model_directory}/d.html",
    ]
    assert main(["diff", model_directory, f"{model_directory}/table.json", *arguments]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [(group["cause"], len(group["ids"])) for group in report["vocabulary"]] == [("lossy UTF-8", 128)]
    assert (report["text"]["count"], [d["text"] for d in report["text"]["divergences"]]) == (3, ["é"])
    assert "lossy UTF-8" in (tmp_path / "d.html").read_text("utf-8")

    (tmp_path / "table.json").write_text('["the"]')
    assert main(["diff", model_directory, f"{model_directory}/table.json"]) == 2
    assert "in hex" in capsys.readouterr().err
    (tmp_path / "texts.txt").write_text("\n")
    assert main(["diff", model_directory, model_directory, *arguments]) == 2
    assert "contains no text" in capsys.readouterr().err


def test_diff_does_not_import_torch(tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps({"model": "any", "messages": CHAT}))
    arguments = [
        "diff",
        get_real_source("sentencepiece"),
        get_real_source("smollm2"),
        "--chat",
        str(tmp_path / "chat.json"),
    ]
    script = (
        f"import sys; from toolkit.commands import main; main({arguments}); assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "the templates render different text" in result.stdout


def test_html_size_is_bounded_for_large_corpus():
    texts = [f"{text_index} <script> " * 8 for text_index in range(2000)]
    diff = tk.diff_tokenizers(load_real_tokenizer("gpt2"), load_real_tokenizer("smollm2"), texts=texts)
    assert len(diff.text.divergences) == 2000
    assert len(diff.to_html()) < 200_000
    assert "<script>" not in diff.to_html()


def test_diff_command_reads_template_flags_from_request_body(tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    ids = load_real_tokenizer("smollm2").encode_chat(messages, continue_final_message=True)
    body = tmp_path / "body.json"
    body.write_text(json.dumps({"messages": messages, "continue_final_message": True, "prompt_ids": ids}))
    assert main(["diff", SMOLLM2, SMOLLM2, "--text", "a", "--chat", str(body)]) == 0
