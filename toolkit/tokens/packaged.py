"""Real tokenizers from upstream Python packages, which need no access to the hub.

Each is written once into a cache, as the files that its model has on the hub.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from toolkit.errors import LoadError
from toolkit.hub import read_json, read_text
from toolkit.tokens.codec import BYTE_ALPHABET
from toolkit.tokens.loading import load_tokenizer
from toolkit.tokens.tokenizer import Tokenizer
from toolkit_data import DATA

PACKAGED_TOKENIZERS = ("tekken", "sentencepiece", "qwen3", "llama3")
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_TOKEN_NAMES = [
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
    *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id", "eom_id", "eot_id"),
    *("python_tag", "image", *(f"reserved_special_token_{number}" for number in range(2, 246))),
]
LLAMA3_ADDED_TOKENS = [
    {"id": 128000 + i, "text": f"<|{name}|>", "special": True} for i, name in enumerate(_LLAMA3_TOKEN_NAMES)
]

_CACHE_VERSION = 1
_WHEELS = {"qwen_agent": "qwen-agent==0.0.34", "llama_models": "llama-models==0.3.0", "trl": "trl==1.21.0"}


@cache
def packaged_tokenizer(name: str) -> Tokenizer:
    """Load "tekken", "sentencepiece", "qwen3" or "llama3". Calls with the same name share one object.

    >>> len(packaged_tokenizer("tekken"))
    131072
    """
    tokenizer = load_tokenizer(packaged_folder(name))
    tokenizer.name = name
    return tokenizer


def packaged_folder(name: str) -> Path:
    """The directory with the tokenizer files of Mistral's Tekken or SentencePiece v3, Qwen3 or Llama 3.

    >>> [path.name for path in packaged_folder("tekken").glob("*.json")]
    ['tekken.json']
    """
    if name not in PACKAGED_TOKENIZERS:
        raise LoadError(
            f"The packaged tokenizers are {', '.join(PACKAGED_TOKENIZERS)}; there is no {name!r}."
        )
    return _get_cached_directory(name, lambda directory: _write_tokenizer(name, directory))


def get_packaged_file(path: str) -> Path:
    """A data file by its path in an upstream package, such as `trl/chat_templates/qwen2_5.jinja`."""
    package = path.partition("/")[0]
    if package in _WHEELS:
        return (
            _get_cached_directory(
                _WHEELS[package], lambda directory: _extract_data_files(_WHEELS[package], directory)
            )
            / path
        )
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise LoadError(f"The package {package} is not installed.")
    return Path(spec.origin).parent.parent / path


def _get_cached_directory(name: str, populate: Callable[[Path], None]) -> Path:
    cache_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    directory = cache_root / "tokenglass" / f"tokenizers-v{_CACHE_VERSION}" / name
    if not directory.is_dir():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory.parent) as temporary_directory:
            staging_directory = Path(temporary_directory, name)
            staging_directory.mkdir()
            populate(staging_directory)
            try:
                staging_directory.rename(directory)  # atomic
            except OSError:
                if not directory.is_dir():  # otherwise another process created it first
                    raise
    return directory


def _extract_data_files(requirement: str, directory: Path) -> None:
    """Extract the data files from a wheel. Nothing is installed, and none of its code is run."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", requirement]
    with TemporaryDirectory() as download_directory:
        process = subprocess.run([*command, "--dest", download_directory], capture_output=True, text=True)
        if process.returncode:
            reason = process.stderr.strip().rpartition("\n")[2]
            raise LoadError(f"pip could not download {requirement}: {reason.rstrip('.')}.")
        with zipfile.ZipFile(next(Path(download_directory).glob("*.whl"))) as wheel:
            suffixes = (".tiktoken", "llama3/tokenizer.model", ".jinja")
            wheel.extractall(directory, [name for name in wheel.namelist() if name.endswith(suffixes)])


def _write_tokenizer(name: str, directory: Path) -> None:
    if name == "tekken":
        shutil.copy(get_packaged_file("mistral_common/data/tekken_240911.json"), directory / "tekken.json")
    elif name == "sentencepiece":
        model = get_packaged_file("mistral_common/data/mistral_instruct_tokenizer_240323.model.v3")
        shutil.copy(model, directory / "tokenizer.model.v3")
    elif name == "qwen3":
        recorded = read_json(DATA / "recorded/qwen3_tokenizer.json")
        spec = _convert_tiktoken_file(recorded["ranks_file"], recorded["regex"], recorded["added_tokens"])
        spec["normalizer"] = {"type": recorded["normalizer"]}
        _write_hub_files(directory, spec, "qwen3_v2", eos_token="<|im_end|>", pad_token="<|endoftext|>")
    else:
        spec = _convert_tiktoken_file(
            "llama_models/llama3/tokenizer.model", LLAMA3_PATTERN, LLAMA3_ADDED_TOKENS
        )
        spec["model"]["ignore_merges"] = True
        bos = "<|begin_of_text|>"
        single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {bos: {"id": bos, "ids": [128000], "tokens": [bos]}},
        }
        _write_hub_files(directory, spec, "llama3", bos_token=bos, eos_token="<|eot_id|>")


def _convert_tiktoken_file(ranks_file: str, pattern: str, added: list[dict[str, Any]]) -> dict[str, Any]:
    """A tiktoken file as a tokenizer.json: any two tokens that join into a third merge at its rank."""
    from toolkit.tokens.tiktoken_codec import read_ranks

    ranks = read_ranks(get_packaged_file(ranks_file))
    vocabulary = {token.decode("latin-1").translate(BYTE_ALPHABET): rank for token, rank in ranks.items()}
    merges = sorted(
        (rank, vocabulary[left], vocabulary[right], f"{left} {right}")
        for piece, rank in vocabulary.items()
        for index in range(1, len(piece))
        if (left := piece[:index]) in vocabulary and (right := piece[index:]) in vocabulary
    )
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    match_flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token["id"], "content": token["text"], "special": token["special"], **match_flags}
            for token in added
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [merge[-1] for merge in merges]},
    }


def _write_hub_files(directory: Path, spec: dict[str, Any], template: str, **token_names: str) -> None:
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "chat_template": read_text(get_packaged_file(f"trl/chat_templates/{template}.jinja")),
        **token_names,
    }
    for name, content in (("tokenizer.json", spec), ("tokenizer_config.json", config)):
        (directory / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
