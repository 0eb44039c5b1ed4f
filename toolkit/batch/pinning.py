"""Selects the hub commit that every engine of a job loads, even if the branch moves during the job."""

from pathlib import Path
from typing import NamedTuple

from toolkit import hub
from toolkit.engine.config import EngineConfig
from toolkit.errors import LoadError, RequestError
from toolkit.tokens import load_tokenizer


class OutputHistory(NamedTuple):
    """What an output's successful rows record about their commit."""

    commit: str | None = None
    v1_time_range: tuple[int, int] | None = None  # the minimum and maximum `created` of version 1 rows


def select_commit(model: str | Path, engine_config: EngineConfig, history: OutputHistory) -> str | None:
    """The commit for a job whose output has `history`. None for a directory."""
    if engine_config.revision is None:
        if history.commit:
            return history.commit
        if history.v1_time_range:
            try:
                return hub.infer_past_commit(str(model), *history.v1_time_range)
            except hub.HubError:
                raise
            except LoadError as error:
                raise RequestError(
                    f"The output's version 1 rows do not record their commit. {error} "
                    "To resume, pass the commit that generated them as --revision."
                ) from None
    return resolve_commit(model, engine_config, history.commit)


def resolve_commit(
    model: str | Path, engine_config: EngineConfig, recorded_commit: str | None = None
) -> str | None:
    """The commit that an engine with `engine_config` would load. Downloads no weights."""

    def check_source(source: hub.ResolvedSource) -> str | None:
        if not isinstance(source, hub.Snapshot):
            return None
        if hub.is_adapter(source) and not hub.has_pinned_base(source):
            raise LoadError(
                f"A job cannot pin the base model of the adapter {model}, whose adapter_config.json has no "
                "commit hash as revision. Download the adapter, and pass its directory."
            )
        # Only after a hub failure can `load_revision` skip a commit. `recorded_commit` has loaded before.
        if source.hub_failure and source.commit not in (recorded_commit, engine_config.revision):
            from toolkit.models.sources import open_model  # imports torch

            open_model(
                source,
                revision=None,
                checkpoint_format=engine_config.checkpoint_format,
                tokenizer=engine_config.tokenizer,
                tokenizer_mode=engine_config.tokenizer_mode,
            )
        return source.commit

    return hub.load_revision(model, engine_config.revision, check_source)


def resolve_tokenizer_commit(model: str | Path, engine_config: EngineConfig) -> str | None:
    """The commit of a `tokenizer` in another repository, to which `revision` does not apply."""
    tokenizer = engine_config.tokenizer
    if not isinstance(tokenizer, str) or tokenizer == str(model) or Path(tokenizer).expanduser().exists():
        return None

    def check_source(source: hub.ResolvedSource) -> str | None:
        if not isinstance(source, hub.Snapshot):
            return None
        if source.hub_failure:  # `load_revision` then skips a commit whose files are not cached
            load_tokenizer(source, mode=engine_config.tokenizer_mode)
        return source.commit

    return hub.load_revision(tokenizer, None, check_source)
