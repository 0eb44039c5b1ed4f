"""Checks of transformers and tokenizers: vocabulary strings, decoding, encoding and chat templates."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from toolkit.errors import RequestError
from toolkit.instruments.audit.target import AuditTarget, Check
from toolkit.instruments.diff.text import load_edge_case_texts
from toolkit.instruments.token_view import Inline, TokenLabel, format_count
from toolkit.output.utf8 import decode_utf8_prefix
from toolkit.tokens.table import TokenKind

_BYTES_WORKAROUND = "Take each id's bytes from tokenizer.table.rows, and decode only complete characters."
_RARE_CHARACTERS = "🦜齉"  # few vocabularies have a token for both
# One character for each byte value that can occur in UTF-8.
_BYTE_COVERING_CODE_POINTS = [
    *range(0x100),
    *range(0x100, 0x800, 0x40),
    0x800,
    *range(0x1000, 0x10000, 0x1000),
    0x10000,
    *range(0x40000, 0x110000, 0x40000),
]


def check_vocabulary(target: AuditTarget) -> Iterator[Check]:
    tokenizer, library = target.tokenizer, target.library
    table = tokenizer.table
    ids = [token_id for token_id, kind in enumerate(table.kinds) if kind != TokenKind.PADDING]

    def build_rows(
        strings: Iterable[tuple[int, str | None]], to_bytes: Callable[[str], bytes]
    ) -> list[bytes]:
        rows = [b""] * len(table)
        for token_id, string in strings:
            if string and token_id < len(table):
                is_literal = string == table.name(token_id) and table.kinds[token_id] != TokenKind.TEXT
                rows[token_id] = (
                    string.encode()
                    if is_literal or string.encode() == table.rows[token_id]
                    else to_bytes(string)
                )
        return rows

    vocabulary = library.get_vocab()
    vocab_rows = build_rows(
        ((token_id, piece) for piece, token_id in vocabulary.items()), tokenizer.codec.decode_token_string
    )
    workaround = "Do not build a table from get_vocab(), especially not by sorting it. " + _BYTES_WORKAROUND
    check = target.check_token_bytes("get_vocab", vocab_rows, workaround)
    if len(vocabulary) < len(ids):
        collapse = f"collapses {len(ids):,} ids into {len(vocabulary):,} keys"
        check = replace(check, problem=", and ".join(filter(None, [collapse, check.problem])))
    yield check

    pieces = zip(ids, library.convert_ids_to_tokens(ids), strict=False)
    yield target.check_token_bytes(
        "convert_ids_to_tokens", build_rows(pieces, tokenizer.codec.decode_token_string), _BYTES_WORKAROUND
    )
    decoded = ((token_id, library.decode([token_id])) for token_id in ids)
    yield target.check_token_bytes("single-id decode", build_rows(decoded, str.encode), _BYTES_WORKAROUND)


def check_incremental_decoding(target: AuditTarget) -> Iterator[Check]:
    tokenizer = target.tokenizer
    workaround = (
        "Feed the tokens' bytes to an incremental UTF-8 decoder, primed with the prompt's last bytes."
    )
    prompt_ids = tokenizer.encode("Say")
    cases = {
        "whole characters": [
            (prompt_ids, ids) for _, ids in _iter_encodable_texts(tokenizer.encode_continuation)
        ]
    }
    if not tokenizer.lossy:
        rare_ids = max(map(tokenizer.encode_continuation, _RARE_CHARACTERS), key=len)
        if len(rare_ids) > 1:
            prefix_ids = tokenizer.encode_continuation("\n")
            suffix_ids = tokenizer.encode_continuation(" red")
            cases["a prompt that ends inside a character"] = [
                (prompt_ids + rare_ids[:-1], rare_ids[-1:] + suffix_ids)
            ]
            cases["an invalid run of bytes"] = [(prompt_ids, prefix_ids + rare_ids[:1] + suffix_ids)]
    for case, samples in cases.items():
        failures: list[tuple[str, Inline]] = []
        for prompt, ids in samples:
            _, incomplete_bytes = decode_utf8_prefix(b"".join(map(tokenizer.token_bytes, prompt)))
            expected = (incomplete_bytes + b"".join(map(tokenizer.token_bytes, ids))).decode(errors="replace")
            try:
                if (text := _decode_incrementally(target.library, prompt, ids)) != expected:
                    failures.append(
                        ("returns incorrect text", [TokenLabel(expected), "→", TokenLabel(text, "bad")])
                    )
            except Exception as error:  # tokenizers raises plain Exception
                failures.append(("raises", [str(error)[:80]]))
        problem, example = failures[0] if failures else (None, None)
        yield Check(f"incremental decode of {case}", problem, workaround, len(failures), example)


def _decode_incrementally(library: Any, prompt: list[int], ids: list[int]) -> str:
    if hasattr(library, "backend_tokenizer"):
        stream = DecodeStream(ids=prompt, skip_special_tokens=True)
        return "".join(stream.step(library.backend_tokenizer, token_id) or "" for token_id in ids)
    # Without a DecodeStream, servers decode all ids at each step and send the new suffix.
    decode = partial(library.decode, skip_special_tokens=True)
    sent_length, text = len(decode(prompt)), ""
    for end in range(1, len(ids) + 1):
        if not (decoded := decode(prompt + ids[:end])).endswith("\ufffd"):
            text, sent_length = text + decoded[sent_length:], len(decoded)
    return text


def check_encoding(target: AuditTarget) -> Iterator[Check]:
    tokenizer, table = target.tokenizer, target.tokenizer.table
    encode = partial(target.library.encode, add_special_tokens=False)

    # Texts with special-token literals are excluded, because a raw prompt encodes those as tokens.
    plain_texts = [
        (text, ids)
        for text, ids in _iter_encodable_texts(tokenizer.encode)
        if not any(marker in text for marker in tokenizer.codec.markers)
    ]
    mismatches = [text for text, ids in plain_texts if encode(text) != ids]
    yield Check(
        "encode",
        f"differs from {tokenizer.path.name} on {format_count(len(mismatches), 'text')}"
        if mismatches
        else None,
        "Load the file directly with PreTrainedTokenizerFast; diff_tokenizers finds a minimal example.",
        len(mismatches),
        TokenLabel(mismatches[0]) if mismatches else None,
    )
    if tokenizer.lossy:
        return

    def round_trip(text: str) -> bytes:
        return b"".join(table.rows[token_id] for token_id in encode(text))

    missing_bytes = set(range(256)) - {row[0] for row in table.rows if len(row) == 1}
    candidates = [
        chr(code_point)
        for code_point in _BYTE_COVERING_CODE_POINTS
        if missing_bytes & set(chr(code_point).encode())
    ]
    dropped = [character for character in candidates if character.encode() not in round_trip(character)]
    yield Check(
        "encode of every byte",
        f"silently drops bytes: {format_count(len(missing_bytes), 'byte value')} have no token"
        if dropped
        else None,
        "Compare the ids' bytes with the text, and reject text that does not round-trip.",
        len(missing_bytes) if dropped else 0,
        [TokenLabel(dropped[0]), "→", TokenLabel(round_trip(dropped[0]), "bad")] if dropped else None,
    )
    has_prefix_space = round_trip("a") == b" a"
    yield Check(
        "encode of forced text",
        "adds a dummy prefix space, which is wrong in the middle of a reply" if has_prefix_space else None,
        "Disable the dummy prefix for forced tokens, as tokenizer.encode_continuation does.",
        example=[TokenLabel("a"), "→", TokenLabel(" a", "bad")] if has_prefix_space else None,
    )


def check_chat_template(target: AuditTarget) -> Iterator[Check]:
    tokenizer, library = target.tokenizer, target.library
    if not (tokenizer.mistral_chat or library.chat_template):
        return

    def apply_template(text: str, **options: Any) -> Any:
        """Return [] if the template rejects `text`. Some templates require a system message."""
        user = {"role": "user", "content": text}
        for messages in ([user], [{"role": "system", "content": "Be brief."}, user]):
            with suppress(TemplateError):
                return library.apply_chat_template(messages, return_dict=False, **options)
        return []

    if not (baseline_ids := apply_template("Hi")):
        yield Check(
            "apply_chat_template", "fails on a plain chat", "Fix the chat template, or pass a different one."
        )
        return
    injected = [
        literal
        for literal, token_id in tokenizer.codec.markers.items()
        if apply_template(f"Say {literal}.").count(token_id) > baseline_ids.count(token_id)
    ]
    yield Check(
        "apply_chat_template",
        f"turns {format_count(len(injected), 'literal')} in user text into special tokens"
        if injected
        else None,
        "Encode user and tool text without special tokens, as tokenizer.encode_chat does.",
        len(injected),
        [TokenLabel(literal, "bad") for literal in injected[:3]],
    )
    if not tokenizer.mistral_chat:
        has_double_bos = library.encode(apply_template("Hi", tokenize=False))[:2] == [tokenizer.bos_id] * 2
        yield Check(
            "encode of a chat's text",
            "duplicates the template's BOS token" if has_double_bos else None,
            "Pass add_special_tokens=False when you encode a template's text.",
        )


def _iter_encodable_texts(encode: Callable[[str], list[int]]) -> Iterator[tuple[str, list[int]]]:
    for text in load_edge_case_texts():
        try:
            yield text, encode(text)
        except RequestError:
            continue
