"""Compare two tokenizers, or a tokenizer and an id-to-bytes table."""

from collections.abc import Iterable
from typing import Any

from toolkit.errors import RequestError
from toolkit.instruments.diff.chats import SAMPLE_CHAT, ChatDiff, EncodedChat
from toolkit.instruments.diff.operands import DiffOperand, load_operand
from toolkit.instruments.diff.report import TokenizerDiff
from toolkit.instruments.diff.text import Segmenter, TextDiff, Texts, iter_texts
from toolkit.instruments.diff.vocabulary import VocabularyDiff
from toolkit.instruments.input_limits import check_text_size
from toolkit.instruments.trace_common import validate_token_ids


def diff_tokenizers(
    a: Any,
    b: Any,
    *,
    texts: Texts | None = None,
    messages: Any = None,
    tools: Any = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    prompt_ids: Iterable[int] | None = None,
) -> TokenizerDiff:
    """Compare `b` with the reference `a`: their vocabularies, their tokenization of texts, and a chat.

    Args:
        a, b: A `Tokenizer`, its hub id or path, a transformers tokenizer, or an id-to-bytes table: a list
            or dict of bytes, a `TokenTable`, an xgrammar `TokenizerInfo` or a JSON file of hex strings.
        texts: Strings, or `Path`s of files with one text per line. By default, a bundled corpus.
        messages, tools, chat_template_kwargs: The chat to encode. By default, a short sample chat.
        prompt_ids: Another system's encoding of `messages`, used instead of `b`'s.

    Returns:
        A report with the differences in `vocabulary`, `text` and `chat`.

    Example:
        >>> import toolkit as tk
        >>> tokenizer = tk.load_tokenizer("openai-community/gpt2")
        >>> rows = list(tokenizer.table.rows)
        >>> del rows[700]
        >>> tk.diff_tokenizers(tokenizer, rows).vocabulary.ids("shift")[:3]
        [700, 701, 702]
    """
    check_text_size([messages, tools, chat_template_kwargs], "The chat")
    first, second = load_operand(a), load_operand(b)
    if second.tokenizer and not first.tokenizer:  # a tokenizer is always the reference for a table
        first, second = second, first
    vocabulary = VocabularyDiff(first.table, second.table, first.has_kinds and second.has_kinds)
    text = None
    if first.tokenizer:
        segmenters = (
            Segmenter(first.tokenizer, vocabulary.a),
            Segmenter(second.tokenizer or first.tokenizer, vocabulary.b),
        )
        text = TextDiff(*segmenters, iter_texts(texts))
    elif texts is not None:
        raise RequestError("Comparing texts needs a tokenizer, but a and b are both tables.")
    if not isinstance(chat_template_kwargs, dict | None):
        raise RequestError("chat_template_kwargs must be an object.")
    template_kwargs = (chat_template_kwargs or {}) | ({"tools": tools} if tools else {})
    chat = _compare_chats(first, second, messages, template_kwargs, prompt_ids)
    return TokenizerDiff(first, second, vocabulary, text, chat)


def _compare_chats(
    a: DiffOperand,
    b: DiffOperand,
    messages: Any,
    template_kwargs: dict[str, Any],
    prompt_ids: Iterable[int] | None,
) -> ChatDiff | None:
    is_requested = messages is not None or prompt_ids is not None or bool(template_kwargs)
    if not (a.tokenizer and b.tokenizer):
        if is_requested:
            raise RequestError("Comparing chats needs two tokenizers; a table has no chat template.")
        return None
    if prompt_ids is not None and messages is None:
        raise RequestError("prompt_ids requires the messages that they encode.")
    if not is_requested and not all(
        tokenizer.chat_template or tokenizer.mistral_chat for tokenizer in (a.tokenizer, b.tokenizer)
    ):
        return None
    messages = SAMPLE_CHAT if messages is None else messages
    first = EncodedChat.from_messages(a.tokenizer, messages, template_kwargs)
    if prompt_ids is None:
        second = EncodedChat.from_messages(b.tokenizer, messages, template_kwargs)
    else:
        second = EncodedChat(b.tokenizer, validate_token_ids(prompt_ids, b.table))
    if first.error and (second.error or prompt_ids is not None):
        if is_requested:
            raise RequestError(first.error)
        return None
    return ChatDiff(first, second)
