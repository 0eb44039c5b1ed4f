"""Encoders for a GGUF vocabulary. The file names its pre-tokenizer, but does not define it."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from toolkit.errors import LoadError
from toolkit.tokens.codec import SPACE_MARK, Codec, build_table, decode_piece
from toolkit.tokens.gguf_file import GgufTokenType, GgufVocabulary
from toolkit.tokens.huggingface import _MARKER_PATTERN, HuggingFaceCodec


class PreTokenizer(NamedTuple):
    patterns: Sequence[str]  # each splits the pieces that the previous one produced
    ignore_merges: bool = False  # a piece that is a whole token bypasses BPE
    add_bos: bool = False  # if the file does not set `add_bos_token`


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_THREE_DIGITS = r"\p{N}{1,3}"


def _build_word_pattern(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_PREFIX}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_WHITESPACE}"


def _build_cased_word_pattern(digits: str, suffix: str = "") -> str:
    words = f"{_PREFIX}{_UPPER}*{_LOWER}+{suffix}|{_PREFIX}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}"


_PRE_TOKENIZER_BY_NAMES = {
    # What llama.cpp applies to a file that names none. It matches no model's own pre-tokenizer.
    ("default",): PreTokenizer([r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
    ("gpt-2", "phi-2", "mpt", "olmo"): PreTokenizer([_GPT2]),
    ("smollm", "starcoder", "refact", "command-r", "exaone"): PreTokenizer([r"\p{N}", _GPT2]),
    ("falcon",): PreTokenizer([r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"]),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizer(
        [_build_word_pattern(_THREE_DIGITS)], ignore_merges=True, add_bos=True
    ),
    ("dbrx", "smaug-bpe"): PreTokenizer([_build_word_pattern(_THREE_DIGITS)]),
    ("qwen2", "deepseek-r1-qwen", "stablelm2"): PreTokenizer([_build_word_pattern(r"\p{N}")]),
    ("qwen35",): PreTokenizer([_build_word_pattern(r"\p{N}", r"\p{L}\p{M}")]),
    ("tekken", "pixtral"): PreTokenizer(
        [_build_cased_word_pattern(r"\p{N}")], ignore_merges=True, add_bos=True
    ),
    ("gpt-4o", "llama4"): PreTokenizer([_build_cased_word_pattern(_THREE_DIGITS, f"{_CONTRACTION}?")]),
}
PRE_TOKENIZERS = {name: value for names, value in _PRE_TOKENIZER_BY_NAMES.items() for name in names}
_GEMMA4 = PreTokenizer([r"[^\n]+|\n+"], add_bos=True)


def build_gguf_codec(vocabulary: GgufVocabulary, path: Path, pattern: str | None) -> Codec:
    """`pattern` replaces the pre-tokenizer of a byte-level vocabulary."""
    if vocabulary.model not in ("gpt2", "llama", "gemma4") or vocabulary.is_lowercase:
        raise LoadError(
            f"{path} has a {'lowercasing ' * vocabulary.is_lowercase}tokenizer of the type "
            f"{vocabulary.model!r}; only case-sensitive 'gpt2', 'llama' and 'gemma4' are supported."
        )
    if pattern and vocabulary.model != "gpt2":
        raise LoadError(f"pattern applies to a byte-level vocabulary, but {path} has {vocabulary.model!r}.")
    pre_tokenizer = _GEMMA4 if vocabulary.model == "gemma4" else PRE_TOKENIZERS.get(vocabulary.pre)
    if pattern:
        pre_tokenizer = (pre_tokenizer or PreTokenizer([]))._replace(patterns=[pattern])
    if pre_tokenizer is None and vocabulary.model == "gpt2":
        raise LoadError(
            f"{path} names the unknown pre-tokenizer {vocabulary.pre!r}. "
            "Pass its regular expression to load_tokenizer as `pattern`."
        )
    try:
        if pre_tokenizer is None or vocabulary.model == "llama":
            return GgufSentencePieceCodec(vocabulary)
        return _build_bpe_codec(vocabulary, pre_tokenizer)
    except Exception as error:  # `tokenizers` raises the base class itself
        raise LoadError(f"Cannot build an encoder from {path}: {error!s:.200}.") from None


def iter_pre_tokenizer_variants(codec: Codec) -> Iterator[tuple[str, Callable[[str], list[int]]]]:
    """Each pre-tokenizer's name, and an encoder that applies it to a byte-level vocabulary."""
    if not isinstance(codec, HuggingFaceCodec) or codec.uses_space_mark or codec.lossy:
        return

    def encode_text(pre_tokenizer: PreTokenizer, text: str) -> list[int]:
        library = tokenizers.Tokenizer(codec.library.model)  # shares the merges
        library.normalizer = codec.library.normalizer
        library.pre_tokenizer = _build_stages(pre_tokenizer, is_byte_level=True)
        return library.encode(text).ids

    for names, pre_tokenizer in _PRE_TOKENIZER_BY_NAMES.items():
        yield names[0], partial(encode_text, pre_tokenizer)


def _build_stages(pre_tokenizer: PreTokenizer, is_byte_level: bool) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, byte_level] if is_byte_level else splits)


def _build_bpe_codec(vocabulary: GgufVocabulary, pre_tokenizer: PreTokenizer) -> Codec:
    is_byte_level = vocabulary.model == "gpt2"
    ids = {
        token: token_id
        for token_id, token in enumerate(vocabulary.tokens)
        if vocabulary.token_type[token_id] != GgufTokenType.UNUSED
    }
    # The left part may itself be a space, so the search for the separator skips one character.
    merges = [(merge[: (index := merge.index(" ", 1))], merge[index + 1 :]) for merge in vocabulary.merges]
    library = tokenizers.Tokenizer(
        models.BPE(ids, merges, ignore_merges=pre_tokenizer.ignore_merges, byte_fallback=not is_byte_level)
    )
    normalization: list[normalizers.Normalizer] = [normalizers.NFC()] if vocabulary.is_nfc else []
    if is_byte_level:
        library.decoder = decoders.ByteLevel()
    else:
        normalization.append(normalizers.Replace(" ", SPACE_MARK))
    library.normalizer = normalizers.Sequence(normalization)
    library.pre_tokenizer = _build_stages(pre_tokenizer, is_byte_level)
    controls = vocabulary.get_tokens_of_type(GgufTokenType.CONTROL, GgufTokenType.UNKNOWN)
    user_defined = vocabulary.get_tokens_of_type(GgufTokenType.USER_DEFINED)
    library.add_tokens([AddedToken(text, special=True, normalized=False) for text in controls.values()])
    library.add_tokens([AddedToken(text, normalized=False) for text in user_defined.values()])

    codec = HuggingFaceCodec(library.to_str(), {}, list(vocabulary.token_names.values()))
    add_bos = pre_tokenizer.add_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    codec.auto_bos_id = vocabulary.bos_token_id if add_bos or not is_byte_level else None
    return codec


class GgufSentencePieceCodec(Codec):
    """Like llama.cpp, and unlike SentencePiece, it adds the dummy prefix after every special token."""

    uses_space_mark = True

    def __init__(self, vocabulary: GgufVocabulary) -> None:
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

        spec = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]  # generated at import
        spec.trainer_spec.model_type = spec.trainer_spec.BPE
        spec.trainer_spec.byte_fallback = GgufTokenType.BYTE in vocabulary.token_type
        spec.normalizer_spec.add_dummy_prefix = spec.normalizer_spec.remove_extra_whitespaces = False
        encoded_types = (GgufTokenType.NORMAL, GgufTokenType.BYTE)
        for token_id, token_type in enumerate(vocabulary.token_type):
            if token_type in encoded_types:
                piece = vocabulary.tokens[token_id]
                spec.pieces.add(piece=piece, score=vocabulary.scores[token_id], type=token_type)
            else:  # a placeholder, because the library rejects the duplicates that converters write
                spec.pieces.add(piece=f"<placeholder {token_id}>", type=GgufTokenType.CONTROL)
        spec.pieces.add(piece="<placeholder unknown>", type=GgufTokenType.UNKNOWN)
        self._encoder = SentencePieceProcessor(model_proto=spec.SerializeToString())
        self._unknown_ids = {len(vocabulary.tokens): vocabulary.unknown_token_id or 0}
        self._prefix = "" if vocabulary.add_space_prefix is False else " "

        user_defined = vocabulary.get_tokens_of_type(GgufTokenType.USER_DEFINED)
        markers = {
            token_id: text for token_id, text in user_defined.items() if _MARKER_PATTERN.fullmatch(text)
        }
        self._word_ids = {
            text: token_id for token_id, text in user_defined.items() if token_id not in markers
        }
        words = sorted(filter(None, self._word_ids), key=len, reverse=True)
        self._word_pattern = re.compile(f"({'|'.join(map(re.escape, words)) or '(?!)'})")
        texts = {
            token_id: decode_piece(piece, vocabulary.token_type[token_id] == GgufTokenType.BYTE)
            for token_id, piece in (vocabulary.get_tokens_of_type(*encoded_types) | user_defined).items()
        }
        controls = vocabulary.get_tokens_of_type(GgufTokenType.CONTROL, GgufTokenType.UNKNOWN)
        self.table = build_table(texts, controls, markers)
        self.lossy = not spec.trainer_spec.byte_fallback
        bos_id = 1 if vocabulary.bos_token_id is None else vocabulary.bos_token_id
        self.auto_bos_id = None if vocabulary.add_bos_token is False else bos_id

    def encode(self, text: str) -> list[int]:
        return self._encode_with_prefix(text, self._prefix)

    def encode_continuation(self, text: str) -> list[int]:
        return self._encode_with_prefix(text, "")

    def _encode_with_prefix(self, text: str, prefix: str) -> list[int]:
        ids = []
        for index, part in enumerate(self._word_pattern.split(text)):
            if index % 2:
                ids.append(self._word_ids[part])
            elif part:
                ids += self._encoder.encode(prefix + part)
        return [self._unknown_ids.get(token_id, token_id) for token_id in ids]
