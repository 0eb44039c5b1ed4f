"""Loads a Tokenizer from a hub id, a directory or a file. Each format's library is imported on demand."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit import hub
from toolkit.errors import LoadError
from toolkit.tokens.codec import Codec
from toolkit.tokens.mistral import MistralChat, TekkenCodec
from toolkit.tokens.tokenizer import Tokenizer
from toolkit.tokens.transformers_tokenizer import (
    TransformersTokenizer,
    build_codec,
    find_mistral_file,
    get_token_names,
)

if TYPE_CHECKING:
    from toolkit.tokens.tiktoken_codec import AddedTokens, NormalForm

type TokenizerSource = hub.Source | hub.Snapshot | Tokenizer | TransformersTokenizer

MODES = ("auto", "hf", "mistral")
_MISTRAL_SENTENCEPIECE = re.compile(r".*\.model\.v\d+(m\d+)?")
_VOCABULARY_FILE = re.compile(r"(tokenizer|tekken|vocab)\.json|.*\.(model(\.v\w+)?|tiktoken)")
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*["}]')
_HAS_MODEL = re.compile(r'"model"\s*:\s*\{')
_TIKTOKEN_START = re.compile(rb"(\xef\xbb\xbf)?\s*[A-Za-z0-9+/]+=*[ \t]+\d+\s")
_TOKEN_KEYS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# As in transformers, these files supersede the JSON files' templates, and a later one an earlier one.
_TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}


def load_tokenizer(
    source: TokenizerSource,
    *,
    revision: str | None = None,
    mode: str = "auto",
    chat_template: str | None = None,
    pattern: str | None = None,
    added_tokens: "AddedTokens | None" = None,
    normalizer: "NormalForm | None" = None,
) -> Tokenizer:
    """Load a tokenizer. It needs no weights, and does not import torch.

    Args:
        source: A hub id, a directory, a transformers tokenizer object, or one file: a tokenizer.json, a
            tekken.json, a SentencePiece model, a tiktoken file or a GGUF file.
        revision: A hub id's branch, tag or commit hash. None means `main`.
        mode: "mistral" or "hf", for a repository that has both tokenizers. "auto" selects Mistral's files,
            unless the repository's template has no `[INST]`, as after a fine-tune to another format.
        chat_template: Jinja text that replaces the model's chat format.
        pattern: The pre-tokenizer's regular expression. A tiktoken file needs it, and so does a GGUF file
            that names an unknown pre-tokenizer.
        added_tokens: A tiktoken file's control tokens, as `{text: id}` or as a list of dicts with "id",
            "text" and "special".
        normalizer: A tiktoken file's Unicode normal form. Qwen's is "NFC".

    Example:
        >>> load_tokenizer("openai-community/gpt2").encode("Hello world")
        [15496, 995]
    """
    if mode not in MODES:
        raise LoadError(f"The tokenizer mode must be one of {', '.join(MODES)}, not {mode!r}.")
    # A file's name is valid Jinja, which would replace every chat with that name.
    if chat_template is not None and not (isinstance(chat_template, str) and "{" in chat_template):
        raise LoadError("chat_template must be the Jinja text itself, not a name or a path.")
    tiktoken_options = {"pattern": pattern, "added": added_tokens, "normalizer": normalizer}
    if isinstance(source, Tokenizer):
        if revision is not None or chat_template is not None or any(tiktoken_options.values()):
            raise LoadError("A tokenizer that is already loaded takes no options; load it from its source.")
        return source
    if isinstance(source, TransformersTokenizer):
        if revision is not None or any(tiktoken_options.values()):
            raise LoadError("A transformers tokenizer takes no option but mode and chat_template.")
        return _convert_transformers_tokenizer(source, mode, chat_template)
    if not isinstance(source, str | os.PathLike | hub.Snapshot):
        raise LoadError(
            "The tokenizer source must be a hub id, a path or a transformers tokenizer, "
            f"not a {type(source).__name__}."
        )

    if not isinstance(source, hub.Snapshot) and (path := Path(source).expanduser()).is_file():
        if revision is not None:
            raise LoadError(f"revision={revision!r} applies to a hub id, but {source} is a file.")
        if is_gguf_file(path):
            if added_tokens or normalizer or mode != "auto":
                raise LoadError(f"mode, added_tokens and normalizer do not apply to the GGUF file {path}.")
            return _load_gguf_file(str(source), path, chat_template, pattern)
        config = _read_config(path.parent) if path.name in ("tokenizer.json", "tokenizer.model") else {}
    else:
        config, path = hub.load_revision(source, revision, lambda resolved: _fetch_files(resolved, mode))
    token_names = {key: _get_token_text(config[key]) for key in _TOKEN_KEYS if config.get(key)}
    codec = _read_codec(path, config, list(token_names.values()), tiktoken_options)

    is_mistral_format = (
        isinstance(codec, TekkenCodec) or _MISTRAL_SENTENCEPIECE.fullmatch(path.name) is not None
    )
    if mode == "mistral" and not is_mistral_format:
        is_mistral_format = (
            codec.uses_space_mark and path.suffix == ".model"
        )  # the first version has no suffix
    if mode != "auto" and is_mistral_format != (mode == "mistral"):
        raise LoadError(f"{path.name} is not a tokenizer of the mode {mode!r}.")
    if is_mistral_format and chat_template is None:
        return Tokenizer(str(source), path, codec, {}, mistral_chat=MistralChat(codec, path))
    return Tokenizer(str(source), path, codec, token_names, chat_template or config.get("chat_template"))


def is_gguf_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _load_gguf_file(name: str, path: Path, chat_template: str | None, pattern: str | None) -> Tokenizer:
    from toolkit.tokens.gguf_codecs import build_gguf_codec
    from toolkit.tokens.gguf_file import read_gguf_vocabulary

    vocabulary = read_gguf_vocabulary(path)
    if chat_template is None and vocabulary.templates:
        chat_template = _join_named_templates(vocabulary.templates, path)
    return Tokenizer(
        name, path, build_gguf_codec(vocabulary, path, pattern), vocabulary.token_names, chat_template
    )


def _convert_transformers_tokenizer(source: Any, mode: str, chat_template: str | None) -> Tokenizer:
    if mistral_path := find_mistral_file(source):
        return load_tokenizer(mistral_path, mode=mode, chat_template=chat_template)
    name = type(source).__name__
    if mode == "mistral":
        raise LoadError(f"A {name} is not a tokenizer of the mode {mode!r}.")
    if chat_template is None and (templates := source.chat_template):
        chat_template = templates if isinstance(templates, str) else _join_named_templates(templates, name)
    return Tokenizer(
        name, Path(source.name_or_path), build_codec(source), get_token_names(source), chat_template
    )


def _fetch_files(source: hub.ResolvedSource, mode: str) -> tuple[dict[str, Any], Path]:
    """The tokenizer's config and the path of its vocabulary file."""
    config = _read_config(source)
    if hub.is_adapter(source) and not (hub.contains_model(source) or _has_vocabulary_file(source)):
        base_config, path = hub.load_adapter_base(source, lambda base: _fetch_files(base, mode))
        return base_config | config, path
    return config, hub.fetch(source, _select_vocabulary_file(source, mode, config.get("chat_template")))


def _has_vocabulary_file(source: hub.ResolvedSource) -> bool:
    return any(_VOCABULARY_FILE.fullmatch(name) for name in hub.list_files(source))


def _select_vocabulary_file(source: hub.ResolvedSource, mode: str, template: str | None) -> str:
    files = hub.list_files(source)
    versioned_files = [name for name in files if "/" not in name and _MISTRAL_SENTENCEPIECE.fullmatch(name)]
    mistral_files, hf_files = ["tekken.json", *reversed(versioned_files)], ["tokenizer.json"]
    # Mistral's own files are the reference for its models. A fine-tune with another chat format
    # often includes stale copies of them.
    has_custom_template = template is not None and "[INST]" not in template
    auto_files = hf_files + mistral_files if has_custom_template else mistral_files + hf_files
    candidates = {"hf": hf_files, "mistral": mistral_files, "auto": auto_files}[mode]
    candidates += ["tokenizer.model", "spiece.model", *(name for name in files if name.endswith(".tiktoken"))]
    for name in candidates:
        if name in files:
            return name
    hub.check_listed(source, "tokenizer file")
    raise LoadError(f"{source} has no tokenizer file: looked for {', '.join(candidates)}.")


def _read_config(source: hub.ResolvedSource) -> dict[str, Any]:
    """The settings that a Hugging Face repository spreads over several files, with one template or none."""
    files = hub.list_files(source)
    config: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json"):
        if name in files:
            settings = hub.read_json(hub.fetch(source, name))
            config |= {key: value for key, value in settings.items() if value is not None}
    templates = _read_named_templates(config.pop("chat_template", []), source)
    for filename, name in _TEMPLATE_FILES.items():
        if filename in files:
            templates[name] = hub.read_text(hub.fetch(source, filename))
    if templates:
        config["chat_template"] = _join_named_templates(templates, source)
    return config


def _read_named_templates(value: Any, source: object) -> dict[str, str]:
    """The `chat_template` of a JSON file: a string, or a list of named templates."""
    if isinstance(value, str):
        return {"default": value}
    templates = {}
    for entry in value if isinstance(value, list) else [None]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
            case _:
                raise LoadError(
                    f"The chat_template of {source} is neither text nor a list of named templates."
                )
    return templates


def _join_named_templates(templates: dict[str, str], source: object) -> str:
    """Some models have one template for chats with tools and another for the rest."""
    if "default" not in templates:
        raise LoadError(f'The chat_template of {source} has no template named "default".')
    if "tool_use" not in templates:
        return templates["default"]
    with_tools, default = (templates[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools +%}" + with_tools + "{%+ else +%}" + default + "{%+ endif %}"


def _get_token_text(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _read_codec(
    path: Path, config: dict[str, Any], special_tokens: list[str], options: dict[str, Any]
) -> Codec:
    """Detects the format by content: `tokenizer.model` is SentencePiece for Llama 2, tiktoken for Llama 3."""
    with path.open("rb") as file:
        header = file.read(1024)
    if header.startswith(b"version https://git-lfs"):
        raise LoadError(f"{path} is only a Git LFS pointer; run `git lfs pull`.")
    if _TIKTOKEN_START.match(header):
        from toolkit.tokens.tiktoken_codec import TiktokenCodec

        if not options["pattern"]:
            raise LoadError(
                f"{path} is a tiktoken file, which contains only ranks: pass pattern and added_tokens."
            )
        return TiktokenCodec(path, options["pattern"], options["added"] or {}, options["normalizer"])
    if any(options.values()):
        raise LoadError(
            f"pattern, added_tokens and normalizer are for tiktoken files, and {path} is not one."
        )
    if not _JSON_START.match(header):
        from toolkit.tokens.sentencepiece_codec import SentencePieceCodec

        return SentencePieceCodec(path)

    from toolkit.tokens.huggingface import HuggingFaceCodec

    text = hub.read_text(path)
    is_tekken = '"default_vocab_size"' in text
    if not is_tekken and not _HAS_MODEL.search(text):  # such as vocab.json or tokenizer_config.json
        raise LoadError(f"{path} is not a valid tokenizer.json or tekken.json: it has no tokenizer model.")
    try:
        return TekkenCodec(text) if is_tekken else HuggingFaceCodec(text, config, special_tokens)
    except Exception as error:  # `tokenizers` raises the base class itself
        raise LoadError(f"{path} is not a valid tokenizer.json or tekken.json: {error!s:.200}.") from None
