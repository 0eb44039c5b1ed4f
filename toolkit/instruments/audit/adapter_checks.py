"""Checks of the tokenizer adapters of xgrammar, llguidance and mistral-common."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from toolkit.instruments.audit.target import AuditTarget, Check
from toolkit.instruments.grammar.states import get_allowed_ids
from toolkit.instruments.token_view import TokenLabel, format_count
from toolkit.tokens.mistral import TekkenCodec
from toolkit.tokens.table import TokenKind

_STRING_SCHEMA = json.dumps({"type": "string"})
_TABLE_WORKAROUND = (
    "Build the library's tokenizer from token bytes (empty for control tokens), as compile_grammar does."
)


def check_xgrammar(target: AuditTarget) -> Iterator[Check]:
    import xgrammar

    name = "xgrammar's adapter"
    try:
        info = xgrammar.TokenizerInfo.from_huggingface(target.library)
    except (ValueError, RuntimeError) as error:
        yield _build_rejection_check(name, target, error)
        return
    yield target.check_token_bytes(name, info.decoded_vocab, _TABLE_WORKAROUND)
    yield from _check_model_settings(name, target, info.stop_token_ids, info.vocab_size)
    if target.tokenizer.lossy or not info.stop_token_ids:  # a tokenizer that cannot be used for generation
        return

    matcher = xgrammar.GrammarMatcher(
        xgrammar.GrammarCompiler(info, max_threads=1).compile_json_schema(_STRING_SCHEMA)
    )
    mask = xgrammar.allocate_token_bitmask(1, info.vocab_size)
    matcher.accept_string('"a')
    matcher.fill_next_token_bitmask(mask)
    yield _check_control_tokens_in_string("xgrammar's mask", target, _decode_bitmask(mask.numpy().tobytes()))

    matcher.accept_string('"')
    matcher.accept_token(info.stop_token_ids[0])
    problem = None
    try:
        matcher.fill_next_token_bitmask(mask)
    except RuntimeError:
        problem = "raises"
    yield Check("xgrammar's mask after EOS", problem, "Check is_terminated() before you fill a bitmask.")


def check_llguidance(target: AuditTarget) -> Iterator[Check]:
    from llguidance import LLMatcher, hf

    name, tokenizer = "llguidance's adapter", target.tokenizer
    try:
        ll_tokenizer = hf.from_tokenizer(target.library, slices=[])
    except ValueError as error:
        yield _build_rejection_check(name, target, error)
        return
    yield target.check_token_bytes(name, _get_adapter_rows(ll_tokenizer, target), _TABLE_WORKAROUND)
    yield from _check_model_settings(name, target, ll_tokenizer.eos_tokens, ll_tokenizer.vocab_size)
    if tokenizer.lossy:
        return

    added_ids = [
        token_id
        for token_id in tokenizer.codec.markers.values()
        if tokenizer.kind(token_id) == TokenKind.ADDED
    ]
    special_ids = [token_id for token_id in reversed(added_ids) if ll_tokenizer.is_special_token(token_id)]
    problem = f"treats {format_count(len(special_ids), 'added token')} as special, so no text can match them"
    yield _build_id_check(
        "llguidance's markers", target, special_ids, problem, "Refer to such tokens by id in the grammar."
    )

    def build_matcher(schema: str) -> Any:
        return LLMatcher(ll_tokenizer, LLMatcher.grammar_from_json_schema(schema), log_level=0)

    forced_ids = [
        token_id
        for token_id, literal in tokenizer.table.control_names.items()
        if token_id in build_matcher(json.dumps({"const": f"{literal} ok"})).compute_ff_tokens()
    ]
    problem = (
        f"forces {format_count(len(forced_ids), 'control token')} where the schema has their literal text"
    )
    workaround = (
        "Give llguidance an encode function that ignores special tokens, such as encode_continuation."
    )
    yield _build_id_check("llguidance's fast-forward", target, forced_ids, problem, workaround)

    string_matcher = build_matcher(_STRING_SCHEMA)
    string_matcher.consume_tokens(tokenizer.encode_continuation('"a'))
    yield _check_control_tokens_in_string(
        "llguidance's mask", target, _decode_bitmask(string_matcher.compute_bitmask())
    )

    failed_matcher = build_matcher(_STRING_SCHEMA)
    failed_matcher.consume_tokens(tokenizer.encode_continuation("x"))
    eos_ids = set(ll_tokenizer.eos_tokens)
    is_silent_error = (
        failed_matcher.is_error() and _decode_bitmask(failed_matcher.compute_bitmask()) == eos_ids
    )
    problem = "allows only EOS, which looks like a normal stop"
    yield Check(
        "llguidance's mask after an error",
        problem if is_silent_error else None,
        "Check is_error() at every step.",
    )


def check_mistral_guidance(target: AuditTarget) -> Iterator[Check]:
    from mistral_common.guidance.tokenizer import from_mistral_tokenizer

    codec = target.tokenizer.codec
    if isinstance(codec, TekkenCodec):  # the only tokenizer type that it supports
        rows = _get_adapter_rows(from_mistral_tokenizer(codec.library), target)
        yield target.check_token_bytes(
            "mistral_common.guidance", rows, "Use it for masks only; never decode with it."
        )


def _get_adapter_rows(ll_tokenizer: Any, target: AuditTarget) -> list[bytes]:
    """llguidance reserves the byte 0xFF. That is not reported, because valid UTF-8 never contains it."""
    reference_rows = target.tokenizer.table.pad_to_width(ll_tokenizer.vocab_size).rows
    return [
        reference_rows[id] if reference_rows[id] == b"\xff" else ll_tokenizer.decode_bytes([id])
        for id in range(ll_tokenizer.vocab_size)
    ]


def _decode_bitmask(bitmask: bytes) -> set[int]:
    return set(get_allowed_ids(np.frombuffer(bitmask, np.int32)))


def _build_rejection_check(name: str, target: AuditTarget, error: Exception) -> Check:
    return Check(
        name, f"rejects {type(target.library).__name__}", _TABLE_WORKAROUND, example=str(error)[:100]
    )


def _build_id_check(
    name: str, target: AuditTarget, ids: Sequence[int], problem: str, workaround: str
) -> Check:
    table = target.tokenizer.table
    examples = [
        TokenLabel.from_token_id(table, token_id, "bad") for token_id in ids[:3] if token_id < len(table)
    ]
    return Check(name, problem if ids else None, workaround, len(ids), examples)


def _check_control_tokens_in_string(name: str, target: AuditTarget, allowed: set[int]) -> Check:
    control_names = target.tokenizer.table.control_names
    allowed_control_ids = sorted(allowed & control_names.keys())
    total = format_count(len(control_names), "control token")
    problem = f"allows {len(allowed_control_ids):,} of {total} inside a JSON string"
    return _build_id_check(name, target, allowed_control_ids, problem, _TABLE_WORKAROUND)


def _check_model_settings(
    name: str, target: AuditTarget, stop_ids: Sequence[int], vocab_size: int
) -> Iterator[Check]:
    missing_eos_ids = sorted(target.eos_ids - set(stop_ids))
    problem = f"misses {len(missing_eos_ids)} of the model's {format_count(len(target.eos_ids), 'EOS id')}"
    yield _build_id_check(
        f"EOS in {name}", target, missing_eos_ids, problem, "Pass it every EOS id of generation_config.json."
    )
    padding_ids = range(vocab_size, target.model_vocab_size)
    problem = f"leaves {format_count(len(padding_ids), 'padded logit')} unmasked"
    yield _build_id_check(
        f"the width of {name}", target, padding_ids, problem, "Pass it the model's vocab_size."
    )
