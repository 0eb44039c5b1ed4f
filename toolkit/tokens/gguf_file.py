"""Reads the `tokenizer.*` metadata of a GGUF file."""

from enum import IntEnum
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from toolkit.errors import LoadError

_TEMPLATE_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
_VOCABULARY_PREFIX = "tokenizer.ggml."
_ID_FIELD_BY_TOKEN_KEY = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}


class GgufTokenType(IntEnum):
    """The values equal those of SentencePiece's piece types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufVocabulary(BaseModel):
    """The `tokenizer.ggml.*` keys, by their last part, and the chat templates by name."""

    model: str
    pre: str = "default"
    tokens: list[str] = Field(min_length=1)
    token_type: list[GgufTokenType] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_space_prefix: bool | None = None
    is_nfc: bool = Field(False, alias="normalizer.nfc")
    is_lowercase: bool = Field(False, alias="normalizer.lowercase")
    templates: dict[str, str] = {}

    @model_validator(mode="after")
    def _fill_token_arrays(self) -> Self:
        self.token_type = self.token_type or [GgufTokenType.NORMAL] * len(self.tokens)
        self.scores = self.scores or [0.0] * len(self.tokens)
        if not len(self.tokens) == len(self.token_type) == len(self.scores):
            raise ValueError("tokens, token_type and scores differ in length")
        return self

    @property
    def token_names(self) -> dict[str, str]:
        """Like llama.cpp, this ignores an id outside the vocabulary."""
        ids = {key: getattr(self, field) for key, field in _ID_FIELD_BY_TOKEN_KEY.items()}
        return {
            key: self.tokens[token_id]
            for key, token_id in ids.items()
            if token_id is not None and 0 <= token_id < len(self.tokens)
        }

    def get_tokens_of_type(self, *token_types: GgufTokenType) -> dict[int, str]:
        return {
            token_id: token
            for token_id, token in enumerate(self.tokens)
            if self.token_type[token_id] in token_types
        }


def read_gguf_vocabulary(path: Path) -> GgufVocabulary:
    """The file is memory-mapped, and no tensor is read."""
    from gguf import GGUFReader, GGUFValueType

    try:
        fields = GGUFReader(path).fields
        # The reader returns what remains of a string that the end of the file truncates.
        for field in fields.values():
            if field.types == [GGUFValueType.STRING] and field.parts[-2][0] != len(field.parts[-1]):
                raise ValueError(f"{field.name} is incomplete")
        values: dict[str, Any] = {
            key.removeprefix(_VOCABULARY_PREFIX): field.contents()
            for key, field in fields.items()
            if key.startswith(_VOCABULARY_PREFIX)
        }
        templates = {name: fields[key].contents() for name, key in _TEMPLATE_KEYS.items() if key in fields}
    except (ValueError, LookupError, OverflowError) as error:
        raise LoadError(f"{path} is a truncated or invalid GGUF file: {error!s:.200}.") from None
    if not values:
        raise LoadError(f"{path} has no vocabulary. If the model is split, pass its first file.")
    try:
        return GgufVocabulary.model_validate(values | {"templates": templates})
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, ["tokenizer.ggml", *first["loc"]]))
        raise LoadError(f"{path} has an invalid vocabulary: {location}: {first['msg']}.") from None
