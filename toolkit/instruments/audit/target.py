"""The tokenizer under audit, with its transformers counterpart and its model's settings."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import GetPydanticSchema

from toolkit import hub
from toolkit.errors import LoadError
from toolkit.instruments.diff.views import format_examples
from toolkit.instruments.diff.vocabulary import VocabularyDiff
from toolkit.instruments.saved_keys import saved_keys
from toolkit.instruments.token_view import Inline, format_count
from toolkit.tokens import Tokenizer
from toolkit.tokens.loading import is_gguf_file
from toolkit.tokens.mistral import TekkenCodec
from toolkit.tokens.table import TokenTable

_SAVED_AS_TEXT = GetPydanticSchema(lambda _, handler: handler(str | None))


@saved_keys(name="check", problem="problem", remedy="remedy", count="count", example="example")
@dataclass(frozen=True)
class Check:
    """The result of one check. The check failed if `problem` is set."""

    name: str
    problem: str | None
    remedy: str | None  # None for a passed check in a loaded report
    count: int = 0  # the number of affected ids or texts, where applicable
    example: Annotated[Inline, _SAVED_AS_TEXT] = None


@dataclass(frozen=True)
class AuditTarget:
    tokenizer: Tokenizer
    library: Any  # a transformers tokenizer
    eos_ids: frozenset[int]  # the EOS ids of the tokenizer and of the model's configuration
    model_vocab_size: int

    def check_token_bytes(self, name: str, rows: list[bytes], remedy: str) -> Check:
        """Compare a library's bytes per id with the reference. Control tokens may map to their names."""
        table = self.tokenizer.table
        names = {
            id: rows[id].decode(errors="replace") for id in table.control_names if id < len(rows) and rows[id]
        }
        text_rows = [b"" if id in names else row for id, row in enumerate(rows)]
        kinds = table.pad_to_width(len(rows)).kinds[: len(rows)]
        diff = VocabularyDiff(table, TokenTable(text_rows, kinds, names))
        if not diff.groups:
            return Check(name, None, remedy)
        problem = "gives " + ", and ".join(map(str, diff.groups[:3]))
        if len(diff.groups) > 3:
            problem += f", and {format_count(len(diff.groups) - 3, 'smaller cause')}"
        return Check(name, problem, remedy, len(diff), format_examples(diff, diff.groups[0]))


def load_transformers_tokenizer(tokenizer: Tokenizer) -> Any:
    """Load the tokenizer through the default loader of transformers."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.tokenization_mistral_common import MistralCommonBackend

    path, source = tokenizer.path, _resolve_model_source(tokenizer)
    try:
        if is_gguf_file(path):
            return AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name, trust_remote_code=False)
        if (
            source is None or not path.is_file()
        ):  # converted from a transformers object, whose `name_or_path` this is
            return AutoTokenizer.from_pretrained(str(path), trust_remote_code=False)
        if tokenizer.mistral_chat or isinstance(tokenizer.codec, TekkenCodec):
            return MistralCommonBackend(path)
        if {"config.json", "tokenizer_config.json"} & set(hub.list_files(source)) and path.stem in (
            "tokenizer",
            "spiece",
        ):
            revision = source.commit if isinstance(source, hub.Snapshot) else None
            return AutoTokenizer.from_pretrained(str(source), revision=revision, trust_remote_code=False)
        return PreTrainedTokenizerFast(tokenizer_file=str(path), **tokenizer.token_names)
    except Exception as error:  # each format raises a different exception type
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise LoadError(
            f"transformers cannot load {path.name} ({reason:.120}); pass its tokenizer object as `library`."
        ) from None


def read_model_settings(tokenizer: Tokenizer) -> tuple[frozenset[int], int]:
    """Read the EOS ids and `vocab_size` from the model's configuration files, if there are any."""
    source = _resolve_model_source(tokenizer)
    eos_ids, vocab_size = set(tokenizer.eos_ids), len(tokenizer)
    if source is None:
        return frozenset(eos_ids), vocab_size
    for name in {"params.json", "config.json", "generation_config.json"} & set(hub.list_files(source)):
        config = hub.read_json(hub.fetch(source, name))
        config |= config.get("text_config") or {}
        eos_token_id = config.get("eos_token_id")
        eos_ids.update(
            eos_token_id if isinstance(eos_token_id, list) else [] if eos_token_id is None else [eos_token_id]
        )
        vocab_size = max(vocab_size, config.get("vocab_size") or 0)
    return frozenset(eos_ids), vocab_size


def _resolve_model_source(tokenizer: Tokenizer) -> hub.ResolvedSource | None:
    """Prefer the hub id to its cache directory, which may contain only some of the model's files."""
    if is_gguf_file(tokenizer.path):  # its directory may hold other models' files
        return None
    if not tokenizer.path.is_file():  # the `name_or_path` of a transformers object; empty if it has none
        try:
            return hub.resolve_source(str(tokenizer.path), revision=None) if tokenizer.path.parts else None
        except LoadError:
            return None
    cache_directory_name = "models--" + tokenizer.name.replace("/", "--")
    parts = tokenizer.path.parts
    if cache_directory_name not in parts:
        return tokenizer.path.parent
    return hub.resolve_source(
        tokenizer.name, revision=parts[parts.index(cache_directory_name) + 2]
    )  # snapshots/COMMIT
