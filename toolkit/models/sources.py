"""Opening a model's checkpoint and tokenizer from the same commit."""

from os import PathLike

from toolkit import hub
from toolkit.errors import LoadError
from toolkit.models.checkpoint import Checkpoint, open_checkpoint
from toolkit.models.lora import open_adapter
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.loading import TokenizerSource


def open_model(
    model: hub.Source | hub.Snapshot | Checkpoint,
    *,
    revision: str | None,
    checkpoint_format: str,
    tokenizer: TokenizerSource | None,
    tokenizer_mode: str,
) -> tuple[Checkpoint, Tokenizer]:
    """`revision` applies to `model`, and to `tokenizer` only if that names the same repository."""
    if not isinstance(model, str | PathLike | hub.Snapshot | Checkpoint):
        raise LoadError(f"model must be a hub id or a directory, not {type(model).__name__}.")
    name: hub.Source
    if isinstance(model, Checkpoint):
        name = model.source
    else:
        name = model.repository if isinstance(model, hub.Snapshot) else model
    separate_tokenizer = (
        None if tokenizer is None or tokenizer == name else load_tokenizer(tokenizer, mode=tokenizer_mode)
    )

    def attach_tokenizer(checkpoint: Checkpoint) -> tuple[Checkpoint, Tokenizer]:
        if separate_tokenizer is not None:
            return checkpoint, separate_tokenizer
        return checkpoint, load_tokenizer(checkpoint.snapshot or checkpoint.source, mode=tokenizer_mode)

    def open_resolved(resolved: hub.ResolvedSource) -> tuple[Checkpoint, Tokenizer]:
        source = resolved if isinstance(resolved, hub.Snapshot) else name  # a directory keeps its given name
        open_source = open_adapter if hub.is_adapter(resolved) else open_checkpoint
        return attach_tokenizer(open_source(source, format=checkpoint_format))

    if not isinstance(model, Checkpoint):
        return hub.load_revision(model, revision, open_resolved)
    if revision is not None:
        raise LoadError(f"revision={revision!r} cannot apply to a Checkpoint; pass it to open_checkpoint.")
    return attach_tokenizer(model)
