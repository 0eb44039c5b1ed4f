"""Snapshots in huggingface_hub's cache.

That cache contains only the files that were downloaded. A manifest beside them records the files that each
commit has on the hub, and the commits that each branch or tag has pointed to.
"""

import uuid
from contextlib import suppress
from fnmatch import filter as filter_names
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from toolkit.hub.snapshot import COMMIT_HASH, Snapshot

MANIFEST_FILENAME = "tokenglass-manifest.json"
# For a commit that is not in the manifest. A repository with a file that matches the pattern is assumed to
# have the named file too, since loading without it would silently lose EOS ids and defaults.
_IMPLIED_FILES = {
    "model*.safetensors": "generation_config.json",
    "tokenizer.json": "tokenizer_config.json",
    "tokenizer.model": "tokenizer_config.json",
}


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    files_by_commit: dict[str, list[str]] = {}
    commits_by_revision: dict[str, list[str]] = {}  # newest first
    modified_time_by_commit: dict[str, float] = {}


def record_snapshot(snapshot: Snapshot, revision: str) -> None:
    """Record that the hub resolved `revision` to `snapshot`."""
    directory = _get_repository_directory(snapshot.repository)
    manifest = _read_manifest(directory)
    manifest.files_by_commit[snapshot.commit] = list(snapshot.files)
    if snapshot.modified_time is not None:
        manifest.modified_time_by_commit[snapshot.commit] = snapshot.modified_time
    with suppress(OSError):  # a read-only cache can still serve its files
        if revision != snapshot.commit:
            commits = [snapshot.commit, *_list_commits(directory, manifest, revision)]
            manifest.commits_by_revision[revision] = list(dict.fromkeys(commits))
        _write_if_changed(directory / MANIFEST_FILENAME, manifest.model_dump_json())
        if revision != snapshot.commit:
            # Downloads by commit hash write no ref, and other libraries need it to load offline.
            _write_if_changed(directory / "refs" / revision, snapshot.commit)


def list_cached_snapshots(repository: str, revision: str) -> list[Snapshot]:
    """The cached commits that `revision` has pointed to, newest first. Each may lack files."""
    directory = _get_repository_directory(repository)
    manifest = _read_manifest(directory)
    snapshots = []
    for commit in _list_commits(directory, manifest, revision):
        if commit in manifest.files_by_commit:
            files = tuple(manifest.files_by_commit[commit])
            modified_time = manifest.modified_time_by_commit.get(commit)
            snapshots.append(Snapshot(repository, commit, files, modified_time=modified_time))
        elif files := _infer_files(directory, commit):
            snapshots.append(Snapshot(repository, commit, files, is_listed=False))
    return snapshots


def read_weight_download_times(repository: str) -> dict[str, float]:
    """For each commit with cached weights, the Unix time at which its first weight file was cached."""
    download_times = {}
    for directory in _get_repository_directory(repository).glob("snapshots/*"):
        # lstat, because commits share blobs and only the symlink is created for each commit.
        if times := [path.lstat().st_mtime for path in directory.glob("*.safetensors")]:
            download_times[directory.name] = min(times)
    return download_times


def _get_repository_directory(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))


def _read_manifest(directory: Path) -> Manifest:
    try:
        return Manifest.model_validate_json((directory / MANIFEST_FILENAME).read_bytes())
    except (OSError, ValidationError):  # the next successful hub request rewrites it
        return Manifest()


def _list_commits(directory: Path, manifest: Manifest, revision: str) -> list[str]:
    if COMMIT_HASH.fullmatch(revision):
        return [revision]
    commits = manifest.commits_by_revision.get(revision, [])
    with suppress(OSError):
        commits = [(directory / "refs" / revision).read_text(encoding="utf-8").strip(), *commits]
    return list(dict.fromkeys(filter(COMMIT_HASH.fullmatch, commits)))


def _infer_files(directory: Path, commit: str) -> tuple[str, ...]:
    root = directory / "snapshots" / commit
    cached = [path.relative_to(root).as_posix() for path in root.rglob("*") if not path.is_dir()]
    implied = [
        filename
        for pattern, filename in _IMPLIED_FILES.items()
        # huggingface_hub records a 404 under .no_exist.
        if filter_names(cached, pattern) and not (directory / ".no_exist" / commit / filename).exists()
    ]
    return tuple(sorted({*cached, *implied}))


def _write_if_changed(path: Path, text: str) -> None:
    """Atomic, because other processes read the cache concurrently."""
    if path.is_file() and path.read_bytes() == text.encode():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(text.encode())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
