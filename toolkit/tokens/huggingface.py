"""tokenizer.json, through the `tokenizers` library."""

import codecs
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken, models

from toolkit.tokens.codec import BYTE_ALPHABET, SPACE_MARK, Codec, Segment, build_table, decode_piece

_BYTE_BY_CODE_POINT = {ord(character): byte for byte, character in enumerate(BYTE_ALPHABET)}

# Other added tokens, such as runs of spaces or a fine-tune's new words, are ordinary text.
_MARKER_PATTERN = re.compile(r"<.+>|\[.+\]")


class HuggingFaceCodec(Codec):
    """The library converts every occurrence of an added token's text to that token.

    So text goes through a second encoder, which shares the model but has special tokens only under random
    aliases. It still receives the whole prompt, which keeps rules such as "prefix the first word" exact.
    """

    def __init__(self, text: str, config: Mapping[str, Any], special_tokens: Sequence[str]) -> None:
        self.library = library = tokenizers.Tokenizer.from_str(text)
        library.no_truncation()
        library.no_padding()
        _add_configured_tokens(library, config)
        self._stages = {
            name: _serialize_stage(getattr(library, name)) for name in ("normalizer", "pre_tokenizer")
        }
        vocabulary = library.get_vocab(with_added_tokens=False)
        self._added = library.get_added_tokens_decoder()
        self._num_unused_ids = max(vocabulary.values()) + 1 - len(vocabulary)

        self._to_bytes = to_bytes = self._detect_notation()
        texts = {token_id: to_bytes(piece) for piece, token_id in vocabulary.items()}
        controls = {vocabulary[name]: name for name in special_tokens if name in vocabulary}
        markers = {}
        for token_id, added in self._added.items():
            if added.special or added.content in special_tokens:
                controls[token_id] = added.content
            elif _MARKER_PATTERN.fullmatch(added.content):
                markers[token_id] = added.content
            else:
                texts[token_id] = to_bytes(added.content) if self.uses_space_mark else added.content.encode()
        self.table = build_table(texts, controls, markers)

        self._nonce = secrets.token_hex(12)
        self._prompt_encoder = self._build_alias_encoder(self._stages)
        self._special_ids = {*controls, *markers}
        # The only control token that plain text may encode to, in a vocabulary that does not cover all text.
        self._unknown_ids = {
            token_id for token_id, name in controls.items() if name.strip("<[]>").lower() == "unk"
        }
        first_ids = library.encode("a").ids[:1]
        self.auto_bos_id = (
            first_ids[0] if first_ids and first_ids[0] in controls.keys() - self._unknown_ids else None
        )

    def encode(self, text: str) -> list[int]:
        return self.encode_segments([text])

    def encode_segments(self, segments: Sequence[Segment]) -> list[int]:
        encoder, original_ids = self._prompt_encoder
        text = "".join(self._get_alias(item) if isinstance(item, int) else item for item in segments)
        # Unlike `encode`, this skips the offsets and releases the GIL.
        return self._restore_ids(encoder.encode_batch_fast([text])[0].ids, original_ids)

    def encode_continuation(self, text: str) -> list[int]:
        encoder, original_ids = self._continuation_encoder
        return self._restore_ids(encoder.encode(text).ids, original_ids)

    def decode_token_string(self, piece: str) -> bytes:
        return self._to_bytes(piece)

    @cached_property
    def _continuation_encoder(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        return self._build_alias_encoder(
            {name: _strip_normalization(stage) for name, stage in self._stages.items()}, keeps_whitespace=True
        )

    def _get_alias(self, token_id: int) -> str:
        return f"\ue000{self._nonce}{token_id}\ue000"

    def _build_alias_encoder(
        self, stages: dict[str, Any], *, keeps_whitespace: bool = False
    ) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """An encoder with these stages, and the original id of each of its added tokens."""
        empty_spec = json.loads(tokenizers.Tokenizer(models.BPE()).to_str())
        encoder = tokenizers.Tokenizer.from_str(json.dumps(empty_spec | stages))
        encoder.model = self.library.model
        # Added tokens are numbered from the token count, so gaps in the vocabulary must be filled first.
        encoder.add_tokens([self._get_alias(-1 - gap) for gap in range(self._num_unused_ids)])
        added = dict(self._added)
        if keeps_whitespace:  # lstrip and rstrip would absorb the whitespace beside an added word
            added = {
                token_id: AddedToken(
                    token.content,
                    single_word=token.single_word,
                    normalized=token.normalized,
                    special=token.special,
                )
                for token_id, token in added.items()
            }
        for token_id in self.markers.values():
            original = added.get(token_id, AddedToken(""))
            added[token_id] = AddedToken(
                self._get_alias(token_id), lstrip=original.lstrip, rstrip=original.rstrip, normalized=False
            )
        encoder.add_tokens(list(added.values()))
        original_ids = {alias.content: token_id for token_id, alias in added.items()}
        assigned = encoder.get_added_tokens_decoder().items()
        return encoder, {
            token_id: original_ids[alias.content]
            for token_id, alias in assigned
            if alias.content in original_ids
        }

    def _restore_ids(self, ids: list[int], original_ids: dict[int, int]) -> list[int]:
        if self._special_ids.isdisjoint(set(ids).difference(original_ids)):
            return list(map(original_ids.get, ids, ids))
        restored_ids = []
        for token_id in ids:
            if token_id in original_ids:
                restored_ids.append(original_ids[token_id])
            elif token_id in self._special_ids and token_id not in self._unknown_ids:
                # Some models have BPE merges that produce a control token from the characters of its name.
                for character in self.table.name(token_id):
                    restored_ids += self._continuation_encoder[0].encode(character).ids
            else:
                restored_ids.append(token_id)
        return restored_ids

    def _detect_notation(self) -> Callable[[str], bytes]:
        """Set `lossy` and `uses_space_mark`, and return the function that converts a piece to its bytes."""
        model = self.library.model
        stages = json.dumps([self._stages, _serialize_stage(self.library.decoder)], ensure_ascii=False)
        prefix = getattr(model, "continuing_subword_prefix", None)
        suffix = getattr(model, "end_of_word_suffix", None)
        is_byte_level = '"ByteLevel"' in stages
        byte_fallback = getattr(model, "byte_fallback", False) or '"ByteFallback"' in stages
        self.uses_space_mark = not is_byte_level and SPACE_MARK in stages
        is_byte_complete = is_byte_level or (byte_fallback and self.uses_space_mark)
        self.lossy = not (isinstance(model, models.BPE) and is_byte_complete) or bool(prefix or suffix)

        decode_plain = (
            _decode_byte_level_piece if is_byte_level else lambda piece: decode_piece(piece, byte_fallback)
        )
        if prefix:
            return lambda piece: (
                decode_plain(piece.removeprefix(prefix))
                if piece.startswith(prefix)
                else b" " + decode_plain(piece)
            )
        if suffix:
            return lambda piece: decode_plain(piece.removesuffix(suffix)) + b" " * piece.endswith(suffix)
        return decode_plain


def _decode_byte_level_piece(piece: str) -> bytes:
    try:
        return codecs.charmap_encode(piece, "strict", _BYTE_BY_CODE_POINT)[0]
    except UnicodeEncodeError:  # an added token that is listed in the vocabulary as plain text
        return piece.encode()


def _serialize_stage(stage: Any) -> Any:
    """A normalizer, pre-tokenizer or decoder in the format of tokenizer.json."""
    return None if stage is None else json.loads(stage.__getstate__())


def _strip_normalization(stage: Any) -> Any:
    """The stage without its dummy prefix, and without any normalisation except the replacement of spaces."""
    match stage:
        case {"normalizers": parts}:
            return stage | {"normalizers": [part for part in parts if part.get("content") == SPACE_MARK]}
        case {"pretokenizers": parts}:
            return stage | {"pretokenizers": [_strip_normalization(part) for part in parts]}
        case {"type": "ByteLevel", "add_prefix_space": _}:
            return stage | {"add_prefix_space": False}
        case {"type": "Metaspace"}:
            return stage | {"prepend_scheme": "never"}
        case {"type": "NFC" | "NFD" | "NFKC" | "NFKD" | "Lowercase" | "Strip" | "Prepend" | "Precompiled"}:
            return None
    return stage


def _add_configured_tokens(library: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Some repositories list their last few added tokens only in tokenizer_config.json."""
    entries = {int(token_id): entry for token_id, entry in (config.get("added_tokens_decoder") or {}).items()}
    for token_id, entry in sorted(entries.items()):
        if library.id_to_token(token_id) is None:
            library.add_tokens([AddedToken(**entry)])
            if library.token_to_id(entry["content"]) != token_id:
                raise ValueError(
                    f"tokenizer_config.json assigns {entry['content']} the unavailable id {token_id}"
                )
