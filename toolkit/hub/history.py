"""The commit that a past load of the default branch used, inferred from timestamps."""

from toolkit.errors import LoadError
from toolkit.hub.resolution import DEFAULT_REVISION, resolve_source
from toolkit.hub.snapshot import Snapshot


def infer_past_commit(repository: str, start_time: int, end_time: int) -> str:
    """The commit that was in use between two Unix times. Raises LoadError unless exactly one matches."""
    from toolkit.hub.cache import list_cached_snapshots, read_weight_download_times

    head = resolve_source(repository)
    assert isinstance(head, Snapshot)
    candidates = set()
    if head.modified_time is not None and head.modified_time <= start_time:
        candidates.add(head.commit)

    # A load downloads its commit's weights, so it used the last commit that was downloaded before it.
    download_times = read_weight_download_times(repository)
    if earlier_commits := [commit for commit, time in download_times.items() if int(time) <= end_time]:
        latest_commit = max(earlier_commits, key=download_times.__getitem__)
        branch_commits = {snapshot.commit for snapshot in list_cached_snapshots(repository, DEFAULT_REVISION)}
        if int(download_times[latest_commit]) <= start_time and (
            len(earlier_commits) == 1 or latest_commit in branch_commits
        ):
            candidates.add(latest_commit)

    if len(candidates) != 1:
        raise LoadError(
            f"The commit of {repository} cannot be determined ({DEFAULT_REVISION} is at {head.commit}; "
            f"commits with cached weights: {', '.join(sorted(download_times)) or 'none'})."
        )
    return candidates.pop()
