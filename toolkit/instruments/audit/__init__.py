"""Check the installed libraries' handling of one tokenizer against its id-to-bytes table."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from toolkit.errors import RequestError
from toolkit.instruments.audit import adapter_checks, transformers_checks
from toolkit.instruments.audit.report import TokenizerAudit
from toolkit.instruments.audit.target import AuditTarget, load_transformers_tokenizer, read_model_settings
from toolkit.tokens import load_tokenizer
from toolkit.tokens.loading import TokenizerSource
from toolkit.tokens.transformers_tokenizer import TransformersTokenizer

PARTS = {
    "vocabulary": transformers_checks.check_vocabulary,
    "incremental": transformers_checks.check_incremental_decoding,
    "encode": transformers_checks.check_encoding,
    "chat": transformers_checks.check_chat_template,
    "xgrammar": adapter_checks.check_xgrammar,
    "llguidance": adapter_checks.check_llguidance,
    "mistral-guidance": adapter_checks.check_mistral_guidance,
}
_PACKAGES = ("transformers", "tokenizers", "mistral-common", "xgrammar", "llguidance")


def audit_tokenizer(
    tokenizer: TokenizerSource, *, library: Any = None, only: str | Iterable[str] | None = None
) -> TokenizerAudit:
    """Check how transformers, tokenizers, xgrammar and llguidance handle a tokenizer.

    Args:
        tokenizer: A `Tokenizer`, a hub id, a path or a transformers tokenizer.
        library: The transformers tokenizer to check. By default, `tokenizer` if it is one, and otherwise
            the one that transformers loads.
        only: The parts to run: "vocabulary", "incremental", "encode", "chat", "xgrammar", "llguidance"
            or "mistral-guidance". By default, all of them.

    Returns:
        A report whose `traps` are the failed checks, each with a `problem` and a `remedy`.

    Example:
        >>> import toolkit as tk
        >>> audit = tk.audit_tokenizer("openai-community/gpt2", only="vocabulary")
        >>> [check.name for check in audit.traps]
        ['single-id decode']
    """
    parts = list(PARTS) if only is None else [only] if isinstance(only, str) else list(dict.fromkeys(only))
    if unknown := set(parts) - set(PARTS):
        raise RequestError(f"only has the unknown part {min(unknown)!r}; the parts are {', '.join(PARTS)}.")
    if library is not None and not hasattr(library, "convert_ids_to_tokens"):
        raise RequestError(f"library must be a transformers tokenizer, not a {type(library).__name__}.")
    if library is None and isinstance(tokenizer, TransformersTokenizer):
        library = tokenizer
    tokenizer = load_tokenizer(tokenizer)
    library = load_transformers_tokenizer(tokenizer) if library is None else library
    target = AuditTarget(tokenizer, library, *read_model_settings(tokenizer))
    checks = [check for part in parts for check in PARTS[part](target)]
    versions = {package: version(package) for package in _PACKAGES}
    return TokenizerAudit(tokenizer.name, type(library).__name__, versions, checks)
