"""Reads a transformers tokenizer object, without importing transformers."""

from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from toolkit.errors import LoadError
from toolkit.tokens.codec import Codec


@runtime_checkable
class TransformersTokenizer(Protocol):
    """Any subclass of transformers' `PreTrainedTokenizerBase`."""

    def convert_ids_to_tokens(self, *args: Any, **kwargs: Any) -> Any: ...

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any: ...


def get_token_names(source: Any) -> dict[str, str]:
    """The literal text of each named special token, by key, such as `bos_token`."""
    return {key: name for key, name in source.special_tokens_map.items() if isinstance(name, str)}


def find_mistral_file(source: Any) -> Path | None:
    """The file that a `MistralCommonBackend` wraps, or None for any other class."""
    instruct_tokenizer = getattr(getattr(source, "tokenizer", None), "instruct_tokenizer", None)
    return None if instruct_tokenizer is None else Path(instruct_tokenizer.tokenizer.file_path)


def build_codec(source: Any) -> Codec:
    """Copy the object's current state, which can differ from its files, as after `add_tokens`."""
    if hasattr(source, "backend_tokenizer"):
        from toolkit.tokens.huggingface import HuggingFaceCodec

        return HuggingFaceCodec(source.backend_tokenizer.to_str(), {}, list(get_token_names(source).values()))
    # The other classes assign ids in Python code, which a table of the vocabulary cannot reproduce.
    raise LoadError(
        f"A {type(source).__name__} has no `backend_tokenizer`. Pass a fast tokenizer, or the path of its "
        "vocabulary file."
    )
