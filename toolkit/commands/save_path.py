"""Prevents --save from overwriting a file that the same command reads."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from toolkit.errors import RequestError

# Arguments that name a model or a tokenizer, whose loaders also read files that no argument names.
MODEL_ARGUMENTS = ("model", "tokenizer", "table", "a", "b")
MODEL_FILE_PATTERNS = (
    "*config.json", "params.json", "*.index.json", "*.safetensors",
    "tokenizer.json", "tekken.json", "vocab.json", "merges.txt", "*.model", "*.model.v*", "*.tiktoken",
    "special_tokens_map.json", "added_tokens.json", "chat_template.json", "*.jinja",
)  # fmt: skip


def check_save_path(args: Namespace) -> None:
    """Every argument is tested, so that a new flag is protected by default."""
    save_path = getattr(args, "save", None)
    if save_path is None or not Path(save_path).exists():
        return
    for input_path in _list_input_paths(args):
        with suppress(OSError):  # a dangling symlink
            if input_path.samefile(save_path):  # compares inodes, which covers symlinks and hard links
                raise RequestError(
                    f"--save {save_path} would overwrite the input {input_path}; choose another path."
                )


def _list_input_paths(args: Namespace) -> Iterator[Path]:
    for name, values in vars(args).items():
        for value in values if isinstance(values, list) else [values]:
            if name != "save" and isinstance(value, str | Path):
                with suppress(OSError, RuntimeError, ValueError):  # most arguments are not paths
                    path = Path(value).expanduser()
                    if path.exists():
                        yield path
                    if name in MODEL_ARGUMENTS:
                        yield from _list_model_files(path)


def _list_model_files(source: Path) -> Iterator[Path]:
    if source.exists():
        directories = [source if source.is_dir() else source.parent]
    else:
        from huggingface_hub import constants

        repository_directory = Path(constants.HF_HUB_CACHE, "--".join(["models", *source.parts]))
        directories = list(repository_directory.glob("snapshots/*"))
    for directory in directories:
        for pattern in MODEL_FILE_PATTERNS:
            yield from directory.glob(pattern)
