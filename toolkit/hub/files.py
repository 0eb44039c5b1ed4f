"""Listing and fetching a model's files. An unresolved hub id costs one request for each call."""

from pathlib import Path

from toolkit.errors import LoadError
from toolkit.hub.reading import Source
from toolkit.hub.resolution import load_revision, resolve_source
from toolkit.hub.snapshot import HubError, ResolvedSource, Snapshot, describe_failure

# A directory is not listed recursively: a tokenizer file may be in a user's home directory.
_DIRECTORY_PATTERNS = ("*", "additional_chat_templates/*")


def list_files(source: Source | Snapshot) -> list[str]:
    """The relative paths of a model's files, with forward slashes, whether or not they are cached."""
    resolved = resolve_source(source)
    if isinstance(resolved, Snapshot):
        return list(resolved.files)
    # A broken symlink is listed, so that fetching it fails and its settings are not silently skipped.
    paths = (path for pattern in _DIRECTORY_PATTERNS for path in resolved.glob(pattern) if not path.is_dir())
    return sorted(path.relative_to(resolved).as_posix() for path in paths)


def fetch(source: Source | Snapshot, filename: str) -> Path:
    """The local path of one of a model's files, downloaded if necessary."""
    return load_revision(source, None, lambda resolved: _fetch_resolved(resolved, filename))


def check_listed(source: ResolvedSource, filename: str) -> None:
    """Call before reporting that a model lacks `filename`. Raises if only the cache is known to lack it."""
    if isinstance(source, Snapshot) and not source.is_listed:
        raise source.create_cache_miss_error(filename)


def _fetch_resolved(source: ResolvedSource, filename: str) -> Path:
    if isinstance(source, Snapshot):
        return _download_file(source, filename)
    path = source / filename
    if path.is_file():
        return path
    if path.is_symlink():
        raise LoadError(f"{path} is a symbolic link to {path.readlink()}, which is not a file.")
    raise LoadError(f"{source} has no file {filename}.")


def _download_file(snapshot: Snapshot, filename: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if filename not in snapshot.files:
        check_listed(snapshot, filename)
        raise LoadError(f"{snapshot} has no file {filename}.")
    cached = try_to_load_from_cache(snapshot.repository, filename, revision=snapshot.commit)
    if isinstance(cached, str):
        return Path(cached)
    if snapshot.hub_failure:
        raise snapshot.create_cache_miss_error(filename)
    try:
        return Path(hf_hub_download(snapshot.repository, filename, revision=snapshot.commit))
    except Exception as error:  # network, HTTP and disk errors share no base class
        raise HubError(f"Cannot download {filename} of {snapshot}: {describe_failure(error)}.") from None
