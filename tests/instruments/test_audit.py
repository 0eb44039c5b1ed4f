"""The expected counts describe the installed libraries. Remove an assertion when upstream fixes its bug."""

import copy
import json

import pytest

import toolkit as tk
from tests.tokens import reference_tokenizers
from tests.tokens.real import load_real_tokenizer
from toolkit.commands import main
from toolkit.errors import RequestError
from toolkit.instruments.audit.target import AuditTarget
from toolkit.instruments.audit.transformers_checks import check_vocabulary


def get_failed_checks(audit):
    return {check.name: check for check in audit.traps}


def test_smollm2_audit_reports_known_library_bugs():
    audit = tk.audit_tokenizer(load_real_tokenizer("smollm2"))
    failed = get_failed_checks(audit)
    assert failed["xgrammar's mask"].problem == "allows 16 of 17 control tokens inside a JSON string"
    assert failed["encode of every byte"].count == 21
    assert failed["apply_chat_template"].count == failed["llguidance's fast-forward"].count == 17
    assert "lossy UTF-8" in failed["single-id decode"].problem
    assert "xgrammar's mask after EOS" in failed
    assert "llguidance's mask after an error" in failed
    assert "incremental decode of a prompt that ends inside a character" in failed
    expected_to_pass = {
        "get_vocab",
        "convert_ids_to_tokens",
        "xgrammar's adapter",
        "llguidance's adapter",
        "llguidance's mask",
    }
    assert expected_to_pass <= {check.name for check in audit.checks} - failed.keys()
    assert all(check.remedy in str(audit) for check in audit.traps)
    assert list(audit.to_frame().query("not ok").check) == list(failed)


def test_tekken_audit_reports_known_library_bugs():
    failed = get_failed_checks(tk.audit_tokenizer(load_real_tokenizer("tekken")))
    assert "collapses 131,072 ids into 130,044 keys" in failed["get_vocab"].problem
    assert failed["convert_ids_to_tokens"].count == failed["single-id decode"].count == 1435
    assert (
        failed["xgrammar's adapter"].problem
        == failed["llguidance's adapter"].problem
        == "rejects MistralCommonBackend"
    )
    assert "a renamed control token" in failed["mistral_common.guidance"].problem


def test_audit_checks_byte_fallback_markers_and_model_config(tmp_path):
    size = reference_tokenizers.write_byte_fallback(tmp_path).get_vocab_size()
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    config["chat_template"] = "{{ bos_token + messages[0].content }}"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "params.json").write_text(json.dumps({"vocab_size": size + 50}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 0]}))
    failed = get_failed_checks(tk.audit_tokenizer(tmp_path))
    assert failed["incremental decode of an invalid run of bytes"].problem == "raises"
    assert "dummy prefix" in failed["encode of forced text"].problem
    assert "duplicates the template's BOS" in failed["encode of a chat's text"].problem
    assert failed["llguidance's markers"].example[0].data == b"<think>"
    assert "collapsed" not in failed["single-id decode"].problem
    for adapter in ("xgrammar's adapter", "llguidance's adapter"):
        assert (failed[f"EOS in {adapter}"].count, failed[f"the width of {adapter}"].count) == (1, 50)


def test_shift_injected_into_get_vocab_is_detected():
    library = copy.copy(reference_tokenizers.load_transformers_tokenizer("gpt2"))
    vocabulary = library.get_vocab()
    library.get_vocab = lambda: {piece: id - (id > 700) for piece, id in vocabulary.items() if id != 700}
    failed = get_failed_checks(
        tk.audit_tokenizer(load_real_tokenizer("gpt2"), library=library, only="vocabulary")
    )
    assert "a shift from id 700 on" in failed["get_vocab"].problem
    assert "convert_ids_to_tokens" not in failed


def test_missing_control_token_is_reported_as_collapsed_keys():
    library = copy.copy(reference_tokenizers.load_transformers_tokenizer("gpt2"))
    vocabulary = library.get_vocab()
    library.get_vocab = lambda: {piece: id for piece, id in vocabulary.items() if piece != "<|endoftext|>"}
    target = AuditTarget(load_real_tokenizer("gpt2"), library, frozenset(), 0)
    assert next(check_vocabulary(target)).problem == "collapses 50,257 ids into 50,256 keys"


@pytest.mark.parametrize(
    ("condition", "problem"),
    [
        ("messages[0].role != 'system'", "turns 5 literals"),
        ("'<think>' in messages[-1].content", "turns 4 literals"),
        ("true", "fails on a plain chat"),
    ],
)
def test_chat_check_handles_template_exceptions(tmp_path, condition, problem):
    reference_tokenizers.write_byte_fallback(tmp_path)
    template = "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}{{ messages[-1].content }}"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert get_failed_checks(tk.audit_tokenizer(tmp_path, only="chat"))[
        "apply_chat_template"
    ].problem.startswith(problem)


def test_only_and_library_arguments_are_validated():
    gpt2, library = load_real_tokenizer("gpt2"), reference_tokenizers.load_transformers_tokenizer("gpt2")
    assert tk.audit_tokenizer(gpt2, library=library, only="chat").finding.startswith("None of the selected")
    assert len(tk.audit_tokenizer(gpt2, library=library, only=["encode", "encode"]).checks) == 3
    with pytest.raises(RequestError, match="transformers tokenizer, not a str"):
        tk.audit_tokenizer(gpt2, library="openai-community/gpt2")


def test_lossy_tokenizer_audit_reports_prefix_space():
    failed = get_failed_checks(tk.audit_tokenizer(load_real_tokenizer("t5")))
    assert "prefix space" in failed["single-id decode"].problem
    assert "get_vocab" not in failed


def test_audit_command_output_and_exit_status(capsys):
    assert main(["audit", "openai-community/gpt2", "--only", "encode"]) == 0
    assert "pass 3 checks" in capsys.readouterr().out
    assert main(["audit", "openai-community/gpt2", "--only", "incremental", "--json"]) == 1
    assert [check["ok"] for check in json.loads(capsys.readouterr().out)["checks"]] == [True, False, True]
    with pytest.raises(RequestError, match="unknown part 'masks'"):
        tk.audit_tokenizer(load_real_tokenizer("gpt2"), only=["masks"])
