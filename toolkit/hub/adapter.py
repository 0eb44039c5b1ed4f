"""Detecting a PEFT adapter and locating its base model. Imports no torch, since tokenizers need it too."""

from collections.abc import Callable

from toolkit.errors import LoadError
from toolkit.hub.files import fetch, list_files
from toolkit.hub.reading import read_json
from toolkit.hub.resolution import load_revision
from toolkit.hub.snapshot import COMMIT_HASH, HubError, ResolvedSource

ADAPTER_CONFIG = "adapter_config.json"


def is_adapter(source: ResolvedSource) -> bool:
    """False for a merged model that retains an adapter_config.json but no adapter weights."""
    files = list_files(source)
    has_adapter_weights = any(name.startswith("adapter_model.") for name in files)
    return ADAPTER_CONFIG in files and (has_adapter_weights or not contains_model(source))


def contains_model(source: ResolvedSource) -> bool:
    files = list_files(source)
    return "config.json" in files and any(
        name.startswith("model") and name.endswith(".safetensors") for name in files
    )


def has_pinned_base(adapter: ResolvedSource) -> bool:
    """Whether the adapter's own files determine the base model's weights."""
    revision = read_json(fetch(adapter, ADAPTER_CONFIG)).get("revision")
    return contains_model(adapter) or COMMIT_HASH.fullmatch(str(revision)) is not None


def load_adapter_base[Result](adapter: ResolvedSource, load: Callable[[ResolvedSource], Result]) -> Result:
    """Call `load` with the base model. As in transformers, a model beside the adapter is its base."""
    if contains_model(adapter):
        return load(adapter)
    config = read_json(fetch(adapter, ADAPTER_CONFIG))
    base_name = config.get("base_model_name_or_path")
    if not base_name or not isinstance(base_name, str):
        raise LoadError(f"The {ADAPTER_CONFIG} of {adapter} has no base_model_name_or_path.")
    is_resolved = False

    def load_resolved(base: ResolvedSource) -> Result:
        nonlocal is_resolved
        is_resolved = True
        if is_adapter(base):
            raise LoadError(f"The base model {base_name} of the adapter {adapter} is itself an adapter.")
        return load(base)

    try:
        return load_revision(base_name, config.get("revision"), load_resolved)
    except LoadError as error:
        if is_resolved:
            raise
        error_class = HubError if isinstance(error, HubError) else LoadError
        raise error_class(
            f"Cannot find the base_model_name_or_path in the {ADAPTER_CONFIG} of {adapter}: {error}"
        ) from None
