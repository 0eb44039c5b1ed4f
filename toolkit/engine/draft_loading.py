"""Opens `draft_model`, and checks that its token ids mean what the model's do."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

from toolkit.engine.config import EngineConfig
from toolkit.errors import LoadError
from toolkit.models import Checkpoint
from toolkit.models.sources import open_model
from toolkit.tokens import Tokenizer


@contextmanager
def name_draft_model_in_errors() -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"draft_model cannot be used: {error}") from error


def open_draft_model(
    source: str | PathLike[str] | Checkpoint, tokenizer: Tokenizer, config: EngineConfig
) -> Checkpoint:
    """Sizes of one model family may differ in their last ids, which are control tokens or padding."""
    with name_draft_model_in_errors():
        checkpoint, draft_tokenizer = open_model(
            source,
            revision=None,
            checkpoint_format=config.checkpoint_format,
            tokenizer=config.tokenizer if isinstance(source, Checkpoint) else None,
            tokenizer_mode=config.tokenizer_mode,
        )
        table, draft_table = tokenizer.table, draft_tokenizer.table
        for token_id, (row, draft_row) in enumerate(zip(table.rows, draft_table.rows, strict=False)):
            if row != draft_row:
                raise LoadError(
                    f"Its vocabulary differs from the model's: id {token_id} is "
                    f"{draft_table.name(token_id)!r} in {draft_tokenizer.name}, "
                    f"but {table.name(token_id)!r} in {tokenizer.name}."
                )
        if checkpoint.config.vocab_size < len(table):
            raise LoadError(
                f"Its vocabulary differs from the model's: its vocab_size is "
                f"{checkpoint.config.vocab_size:,}, but the tokenizer has {len(table):,} ids."
            )
    return checkpoint
