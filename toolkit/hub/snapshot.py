"""One commit of a hub repository."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.errors import LoadError

COMMIT_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class HubError(LoadError):
    """A file or a file list that neither the hub nor its cache supplied."""


@dataclass(frozen=True)
class Snapshot:
    repository: str
    commit: str
    files: tuple[str, ...] = field(repr=False)
    is_listed: bool = True  # False if `files` was inferred from the cache instead of listed by the hub
    hub_failure: str | None = None  # if set, only cached files are read
    modified_time: float | None = None  # the hub's lastModified, as Unix time

    def __str__(self) -> str:
        return self.repository

    def create_cache_miss_error(self, filename: str) -> HubError:
        return HubError(
            f"The cache has no {filename} for {self.repository} at commit {self.commit[:12]}, "
            f"and {self.hub_failure}."
        )


ResolvedSource = Path | Snapshot


def describe_failure(error: BaseException) -> str:
    """The cause of a failed hub request, as a clause of an error message."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated (accept its terms and run `hf auth login`)"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "the hub has no such model (a private one needs `hf auth login`)"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered HTTP {error.response.status_code} {error.response.reason_phrase}"
    detail = str(error).strip().partition("\n")[0].rstrip(".")
    return f"the hub request failed ({type(error).__name__}: {detail})"
