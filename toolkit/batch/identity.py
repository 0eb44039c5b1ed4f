"""Fingerprints of what produces a job's rows, so that one output never mixes two models or templates."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit import hub
from toolkit.batch.pinning import OutputHistory, select_commit
from toolkit.batch.processing import count_prompt_tokens
from toolkit.engine.config import EngineConfig
from toolkit.errors import LoadError
from toolkit.hub.adapter import ADAPTER_CONFIG
from toolkit.tokens import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from toolkit.engine.engine import Engine

# Engine settings that identify the model. The others may change between runs, for example to use less memory.
# Fingerprint key: Engine keyword. The keys and their order are hashed, so changing them stops jobs resuming.
MODEL_SETTINGS = {
    "dtype": "dtype",
    "quantization": "quantization",
    "checkpoint_format": "checkpoint_format",
    "kv_cache_dtype": "kv_cache_dtype",
    "fp8_activations": "fp8_activations",
}
V1_SETTINGS = {
    "dtype": "dtype",
    "quantization": "quantization",
    "tokenizer": "tokenizer",
    "tokenizer_mode": "tokenizer_mode",
    "checkpoint_format": "checkpoint_format",
}
MODEL_FILES = ("*.safetensors", "config.json", "generation_config.json", "params.json")
V1_MODEL_FILES = ("*.safetensors", "*config.json", "params.json")
SAMPLE_COUNT, SAMPLE_BYTES = 256, 1024


@dataclass(frozen=True)
class JobIdentity:
    """Each fingerprint is computed on first use, as only one format version may be needed."""

    model: str
    engine_config: EngineConfig
    served_names: Sequence[str]
    input_digest: str
    read_history: Callable[[str], OutputHistory] = lambda model_fingerprint: OutputHistory()

    @cached_property
    def commit(self) -> str | None:
        """None for a directory. Rows record it in `revision`, so `model_fingerprint` omits it."""
        is_directory = Path(self.model).expanduser().is_dir()
        history = OutputHistory() if is_directory else self.read_history(self.model_fingerprint)
        return select_commit(self.model, self.engine_config, history)

    @cached_property
    def model_fingerprint(self) -> str:
        directory = Path(self.model).expanduser()
        weights = _hash_directory(directory) if directory.is_dir() else self.model
        return _hash_json([weights, self._select_settings(MODEL_SETTINGS)])[:12]

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        source = self.engine_config.tokenizer or self.model
        revision = self.commit if source == self.model else None
        mode = self.engine_config.tokenizer_mode
        return fingerprint_tokenizer(load_tokenizer(source, revision=revision, mode=mode))

    @cached_property
    def v1_fingerprint(self) -> str:
        """Version 1 has one fingerprint for the whole input and the model. It omits most tokenizer files."""
        weights = _sample_directory(self.model) or self.model
        parts = [self.input_digest, weights, list(self.served_names), self._select_settings(V1_SETTINGS)]
        return _hash_json(parts)[:16]

    def build_engine_check(self, v1_prompt_lengths: Sequence[tuple[bytes, int]]) -> "EngineCheck":
        # Sampled first, so that the check also detects weights that change while they are being hashed.
        directory_sample = _sample_directory(self.model)
        self.model_fingerprint  # noqa: B018
        return EngineCheck(directory_sample, self.tokenizer_fingerprint, v1_prompt_lengths)

    def _select_settings(self, keywords: dict[str, str]) -> dict[str, str]:
        return {
            key: str(getattr(self.engine_config, keyword))
            for key, keyword in keywords.items()
            if getattr(self.engine_config, keyword) not in (None, "auto", True)  # the defaults
        }


@dataclass(frozen=True)
class EngineCheck:
    """What each engine of a job must match. A Ray worker may load hours later, or from another disk."""

    directory_sample: str | None  # None for a hub id
    tokenizer_fingerprint: str
    v1_prompt_lengths: Sequence[tuple[bytes, int]]  # chat request lines, and the prompt_tokens of their rows

    def verify_engine(self, engine: "Engine") -> None:
        if fingerprint_tokenizer(engine.tokenizer) != self.tokenizer_fingerprint:
            raise LoadError(f"The tokenizer or chat template of {engine.name} changed after the job started.")
        if _sample_directory(engine.name) != self.directory_sample:
            raise LoadError(f"The weights or configs of {engine.name} changed after the job started.")
        # Version 1 rows do not record the template, so their prompt lengths are the only evidence of it.
        # A majority is required because a release may fix the encoding of an unusual request.
        changed_count = sum(
            count_prompt_tokens(engine, data) not in (None, length) for data, length in self.v1_prompt_lengths
        )
        if 2 * changed_count > len(self.v1_prompt_lengths):
            raise LoadError(
                "The output's version 1 rows were generated with another tokenizer or chat template (their "
                "prompt_tokens differ), so it was not modified; choose another output."
            )


def fingerprint_tokenizer(tokenizer: Tokenizer) -> str:
    # The path of a tokenizer that was built in memory need not be a file.
    vocabulary = _hash_file(tokenizer.path) if tokenizer.path.is_file() else tokenizer.name
    token_names, markers = sorted(tokenizer.token_names.items()), sorted(tokenizer.codec.markers.items())
    return _hash_json([vocabulary, tokenizer.chat_template, token_names, markers])[:12]


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_files(directory: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in directory.glob(pattern))


def _hash_directory(directory: Path) -> list[str]:
    """By content, since a directory may move; in full, since training may change only a few weights."""
    with ThreadPoolExecutor(8) as pool:  # hashlib releases the GIL
        hashes = list(pool.map(_hash_file, _list_files(directory, MODEL_FILES)))
    if hub.is_adapter(directory):
        hashes += _hash_file(directory / ADAPTER_CONFIG), _identify_adapter_base(directory, _hash_directory)
    return hashes


def _identify_adapter_base(adapter: Path, hash_directory: Callable[[Path], object]) -> str:
    def identify_source(base: hub.ResolvedSource) -> str:
        return base.commit if isinstance(base, hub.Snapshot) else _hash_json(hash_directory(base))

    return "" if hub.contains_model(adapter) else hub.load_adapter_base(adapter, identify_source)


def _sample_directory(model: str | Path) -> str | None:
    directory = Path(model).expanduser()
    if not directory.is_dir():
        return None
    digest = hashlib.sha256()
    for path in _list_files(directory, V1_MODEL_FILES):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // SAMPLE_COUNT, SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    if hub.is_adapter(directory):
        digest.update(_identify_adapter_base(directory, _sample_directory).encode())
    return digest.hexdigest()
