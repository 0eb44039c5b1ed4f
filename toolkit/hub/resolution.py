"""Resolves a model's name and revision to a directory or to one commit of a hub repository."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from toolkit.errors import LoadError
from toolkit.hub.reading import Source
from toolkit.hub.snapshot import COMMIT_HASH, HubError, ResolvedSource, Snapshot, describe_failure

DEFAULT_REVISION = "main"
REQUEST_TIMEOUT_SECONDS = 10
# A mistyped path to a file is not sent to the hub.
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)(?<!\.model)(?<!\.tiktoken)")
# A git ref name. It becomes a path under the cache's refs/, so no component may be empty or start with a dot.
_REVISION = re.compile(r"[^\s./\\:][^\s/\\:]*(/[^\s./\\:][^\s/\\:]*)*")


def load_revision[Result](
    source: Source | Snapshot, revision: str | None, load: Callable[[ResolvedSource], Result]
) -> Result:
    """Call `load` with a directory, or with the one commit that `revision` resolves to.

    If the hub fails, the result is that of the newest cached commit for which `load` raises no HubError.
    """
    if isinstance(source, Snapshot):
        return load(source)
    path = Path(source).expanduser()
    if source and path.is_dir():
        if revision is not None:
            raise LoadError(f"revision={revision!r} applies to a hub id, but {source} is a directory.")
        return load(path)
    if path.is_file():
        raise LoadError(f"{source} is a file; pass the model's directory or its hub id.")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise LoadError(f"There is no file or directory {str(source)!r}.")
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise LoadError(f"revision must be a branch, a tag or a commit hash, not {revision!r}.")

    load_errors = []
    for snapshot in _iterate_snapshots(source, revision or DEFAULT_REVISION):
        try:
            result = load(snapshot)
        except HubError as error:
            load_errors.append(error)
            continue
        if load_errors and snapshot.hub_failure:
            logging.getLogger("tokenglass").warning(
                "%s Loading the earlier commit %s.", load_errors[0], snapshot.commit[:12]
            )
        return result
    raise load_errors[-1]


def resolve_source(source: Source | Snapshot, revision: str | None = None) -> ResolvedSource:
    """Pass the result to `list_files` and `fetch`, so that all calls read the same commit."""
    return load_revision(source, revision, lambda resolved: resolved)


def _iterate_snapshots(repository: str, revision: str) -> Iterator[Snapshot]:
    """The snapshots to try, in order. Yields at least one, or raises HubError."""
    # These imports are too slow for --help.
    from huggingface_hub import errors, is_offline_mode
    from huggingface_hub.utils import httpx

    from toolkit.hub.cache import list_cached_snapshots

    cached = list_cached_snapshots(repository, revision)
    if COMMIT_HASH.fullmatch(revision) and cached and cached[0].is_listed and not is_offline_mode():
        yield cached[0]  # a commit is immutable, so its file list needs no request
        return

    # The first request is not retried, so that a cached model starts without delay when the hub is down.
    try:
        yield _request_snapshot(repository, revision, retry_on_exceptions=(), retry_on_status_codes=())
        return
    except errors.RevisionNotFoundError:
        raise HubError(f"{repository} has no revision {revision!r}.") from None
    except Exception as error:  # network, HTTP and parsing errors share no base class
        failure = describe_failure(error)
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
        is_overloaded = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500
        is_transient = is_overloaded or isinstance(error, httpx.TransportError)

    # A retry can return the real file list, which is preferred to an inferred one.
    deferred = cached if is_overloaded and cached and not cached[0].is_listed else []
    if not deferred:
        yield from (replace(snapshot, hub_failure=failure) for snapshot in cached)
    if is_transient:
        try:
            yield _request_snapshot(repository, revision)
            return
        except Exception as error:
            failure = describe_failure(error)
    yield from (replace(snapshot, hub_failure=failure) for snapshot in deferred)
    if not cached:
        at_revision = "" if revision == DEFAULT_REVISION else f" at revision {revision!r}"
        raise HubError(f"{repository!r} is not a directory or a cached model{at_revision}, and {failure}.")


def _request_snapshot(repository: str, revision: str, **retry_options: Any) -> Snapshot:
    """One request returns the commit and its files. `model_info` makes the same request but never retries."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, validate_repo_id

    from toolkit.hub.cache import record_snapshot

    validate_repo_id(repository)
    url = f"{constants.ENDPOINT}/api/models/{repository}"
    if revision != DEFAULT_REVISION:
        url += f"/revision/{quote(revision, safe='')}"
    response = http_backoff(
        "GET", url, headers=build_hf_headers(), timeout=REQUEST_TIMEOUT_SECONDS, **retry_options
    )
    hf_raise_for_status(response)
    info = response.json()
    if not COMMIT_HASH.fullmatch(info["sha"]):
        raise ValueError(f"{info['sha']!r} is not a commit hash")
    files = tuple(sorted(file["rfilename"] for file in info["siblings"]))
    last_modified = info.get("lastModified")
    modified_time = datetime.fromisoformat(last_modified).timestamp() if last_modified else None
    snapshot = Snapshot(repository, info["sha"], files, modified_time=modified_time)
    record_snapshot(snapshot, revision)
    return snapshot
