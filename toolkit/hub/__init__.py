"""The files of a model, whether it is a directory or a repository on the Hugging Face hub."""

from toolkit.hub.adapter import contains_model, has_pinned_base, is_adapter, load_adapter_base
from toolkit.hub.files import check_listed, fetch, list_files
from toolkit.hub.history import infer_past_commit
from toolkit.hub.reading import Source, read_json, read_text
from toolkit.hub.resolution import load_revision, resolve_source
from toolkit.hub.snapshot import HubError, ResolvedSource, Snapshot

__all__ = [
    "HubError",
    "ResolvedSource",
    "Snapshot",
    "Source",
    "check_listed",
    "contains_model",
    "fetch",
    "has_pinned_base",
    "infer_past_commit",
    "is_adapter",
    "list_files",
    "load_adapter_base",
    "load_revision",
    "read_json",
    "read_text",
    "resolve_source",
]
