"""Locating a checkpoint's files and reading its configs, before any weight is downloaded."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from toolkit import hub
from toolkit.errors import LoadError
from toolkit.models.config import ModelConfig
from toolkit.models.config_parser import get_text_config, parse_config
from toolkit.models.formats import FORMATS, HF, MISTRAL, CheckpointFormat, convert_mistral_params
from toolkit.models.generation_config import parse_eos_ids, parse_sampling_defaults
from toolkit.models.tensors import Tensors, open_safetensors
from toolkit.models.weight_shapes import estimate_weight_bytes
from toolkit_kernels.interface import KernelBackend

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class Checkpoint:
    source: str  # the hub id or directory
    format: str  # "hf" or "mistral"
    config: ModelConfig
    open_tensors: Callable[[], AbstractContextManager[Tensors]] = field(repr=False)  # may download
    eos_ids: tuple[int, ...] = ()  # empty if only the tokenizer defines them
    sampling_defaults: dict[str, Any] = field(default_factory=dict)
    snapshot: hub.Snapshot | None = None  # None for a directory

    @property
    def revision(self) -> str | None:
        """The hash of the commit that the files come from."""
        return None if self.snapshot is None else self.snapshot.commit

    def weight_bytes(self, kernels: KernelBackend) -> int:
        """The memory that the loaded weights will take on a backend, from the config alone."""
        return estimate_weight_bytes(self.config, kernels)


def open_checkpoint(
    source: hub.Source | hub.Snapshot, *, format: str = "auto", revision: str | None = None
) -> Checkpoint:
    """Read the configs of a hub id or directory. Of a repository that holds both formats, one is used.

    `revision` is a branch, tag or commit hash. The weights are later read from the same commit.
    """
    name = str(source) if isinstance(source, hub.Snapshot) else os.fspath(source)
    return hub.load_revision(source, revision, lambda resolved: _open_first_format(name, resolved, format))


def _open_first_format(name: str, source: hub.ResolvedSource, format: str) -> Checkpoint:
    files = hub.list_files(source)
    load_errors = []
    for checkpoint_format in _get_candidate_formats(source, files, format):
        try:
            return _open_format(name, source, files, checkpoint_format)
        except LoadError as error:  # the other format may be supported, or be the one that is cached
            if isinstance(error, hub.HubError) and not _is_cache_only(source):
                raise  # a failed download must not change the format
            load_errors.append(error)
    raise next((error for error in load_errors if isinstance(error, hub.HubError)), load_errors[0])


def _is_cache_only(source: hub.ResolvedSource) -> bool:
    return isinstance(source, hub.Snapshot) and source.hub_failure is not None


def _open_format(
    source_name: str, source: hub.ResolvedSource, files: list[str], checkpoint_format: CheckpointFormat
) -> Checkpoint:
    def read_optional(name: str) -> dict[str, Any]:
        return read_settings(source, name) if name in files else {}

    raw_config = read_settings(source, checkpoint_format.config_file)
    if checkpoint_format is MISTRAL:
        hf_config = (
            {} if "max_position_embeddings" in raw_config else get_text_config(read_optional(HF.config_file))
        )
        raw_config = convert_mistral_params(raw_config, hf_config.get("max_position_embeddings"))
    config = parse_config(raw_config)
    shards = find_shards(source, files, checkpoint_format)
    defaults = read_optional("generation_config.json")
    if _is_cache_only(source):
        for shard in shards:
            hub.fetch(source, shard)  # fail while another format or cached commit can still be tried
    return Checkpoint(
        source=source_name,
        format=checkpoint_format.name,
        config=config,
        open_tensors=lambda: open_safetensors([hub.fetch(source, shard) for shard in shards]),
        eos_ids=parse_eos_ids(defaults, get_text_config(raw_config)),
        sampling_defaults=parse_sampling_defaults(defaults),
        snapshot=source if isinstance(source, hub.Snapshot) else None,
    )


def read_settings(source: hub.ResolvedSource, filename: str) -> dict[str, Any]:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # The last duplicate key wins, so a leftover "rope_scaling": null would override a user's edit.
        settings = dict(pairs)
        for key, value in pairs:
            if value is not None and settings[key] is None:
                raise LoadError(f"The {filename} of {source} sets {key} twice, last to null; remove one.")
        return settings

    return hub.read_json(hub.fetch(source, filename), object_pairs_hook=build_object)


def _get_candidate_formats(
    source: hub.ResolvedSource, files: list[str], requested_format: str
) -> list[CheckpointFormat]:
    if requested_format != "auto" and requested_format not in FORMATS:
        raise LoadError(f"Unknown checkpoint format {requested_format!r}; expected auto, hf or mistral.")
    allowed = list(FORMATS.values()) if requested_format == "auto" else [FORMATS[requested_format]]
    configured = [candidate for candidate in allowed if candidate.config_file in files]
    if not configured:
        names = " or ".join(candidate.config_file for candidate in reversed(allowed))
        hub.check_listed(source, names)
        raise LoadError(f"{source} is not a checkpoint: it has no {names}.")
    # If neither format has weights, keep one, so that an unsupported architecture is reported first.
    return [candidate for candidate in configured if candidate.find_weight_files(files)] or configured[-1:]


def find_shards(
    source: hub.ResolvedSource, files: list[str], checkpoint_format: CheckpointFormat
) -> list[str]:
    unsharded_filename = f"{checkpoint_format.stem}.safetensors"
    if unsharded_filename in files:
        return [unsharded_filename]
    if checkpoint_format.index_file in files:
        weight_map = hub.read_json(hub.fetch(source, checkpoint_format.index_file)).get("weight_map")
        if not isinstance(weight_map, dict):
            raise LoadError(f"The {checkpoint_format.index_file} of {source} has no weight_map.")
        shards = sorted(set(map(str, weight_map.values())))
        for shard in shards:
            if shard not in files:
                hub.check_listed(source, shard)
                raise LoadError(f"The checkpoint is incomplete: {source} is missing the shard {shard}.")
        return shards
    hub.check_listed(source, f"{unsharded_filename} or {checkpoint_format.index_file}")
    if shards := checkpoint_format.find_weight_files(files):
        return shards
    if any(name.endswith(PICKLE_SUFFIXES) for name in files):
        raise LoadError(
            f"{source} has only pickled weights, which can run code; convert them to safetensors."
        )
    raise LoadError(f"{source} has no weights: {unsharded_filename} is missing.")
