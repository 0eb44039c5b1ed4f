"""One interface over every tokenizer format."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit.errors import RequestError
from toolkit.tokens.codec import SPACE_MARK, Codec, Segment
from toolkit.tokens.messages import check_text, read_chat
from toolkit.tokens.reasoning import find_reasoning_tags
from toolkit.tokens.special_tokens import SpecialTokenSplitter
from toolkit.tokens.table import TokenKind

if TYPE_CHECKING:
    from toolkit.tokens.mistral import MistralChat
    from toolkit.tokens.template import ChatTemplate

# For files that do not name an EOS token.
_DEFAULT_EOS_TOKENS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "</s>",
    "<eos>",
)


class Tokenizer:
    """A vocabulary, its encoder and its chat format, as returned by `load_tokenizer`. It is thread-safe.

    Attributes:
        name: The name of the source that it was loaded from.
        path: The path of the vocabulary file.
        table: The `TokenTable`, with the bytes and kind of every id.
        lossy: Whether encoding can lose text, as with Unigram and WordPiece vocabularies.
        chat_template: The Jinja template, or None.
        bos_id: The id of the BOS token, or None.
        eos_ids: The ids of the EOS tokens.
        token_names: Maps keys such as "eos_token" to the token's literal text.

    Example:
        >>> import toolkit as tk
        >>> tokenizer = tk.load_tokenizer("openai-community/gpt2")
        >>> tokenizer.decode(tokenizer.encode("Hello world"))
        'Hello world'
    """

    def __init__(
        self,
        name: str,
        path: Path,
        codec: Codec,
        token_names: Mapping[str, str],
        chat_template: str | None = None,
        mistral_chat: "MistralChat | None" = None,
    ) -> None:
        self.name = name
        self.path = path  # the vocabulary file
        self.codec = codec
        self.table = codec.table
        self.lossy = codec.lossy
        self.chat_template = chat_template
        self.mistral_chat = mistral_chat

        markers = codec.markers
        self.reasoning_tags = find_reasoning_tags(markers, chat_template)
        self.bos_id = markers.get(token_names.get("bos_token", ""), codec.auto_bos_id)
        eos_tokens = (
            [token_names["eos_token"]] if token_names.get("eos_token") in markers else _DEFAULT_EOS_TOKENS
        )
        self.eos_ids = tuple(markers[text] for text in eos_tokens if text in markers)
        ids_by_name = {"bos_token": self.bos_id, "eos_token": next(iter(self.eos_ids), None)}
        self.token_names = {
            key: self.table.name(token) for key, token in ids_by_name.items() if token is not None
        }
        self.token_names.update(token_names)

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"<Tokenizer {self.name}: {len(self):,} ids{', lossy' if self.lossy else ''}>"

    def token_bytes(self, token: int) -> bytes:
        r"""The exact bytes of a token id, which may be a partial character. A control token has none.

        >>> import toolkit as tk
        >>> tokenizer = tk.load_tokenizer("openai-community/gpt2")
        >>> [tokenizer.token_bytes(token) for token in tokenizer.encode("a 🦊")]
        [b'a', b' \xf0\x9f', b'\xa6', b'\x8a']
        """
        return self.table.rows[self._check_token_id(token)]

    def kind(self, token: int) -> TokenKind:
        """Whether a token id is "text", "control", "added" or "padding".

        >>> import toolkit as tk
        >>> tk.load_tokenizer("openai-community/gpt2").kind(50256) == "control"
        True
        """
        return self.table.kinds[self._check_token_id(token)]

    def marker_id(self, text: str) -> int | None:
        """The id of the control token or marker whose literal text is `text`, or None.

        >>> import toolkit as tk
        >>> tk.load_tokenizer("openai-community/gpt2").marker_id("<|endoftext|>")
        50256
        """
        return self.codec.markers.get(text)

    @cached_property
    def prefix_space(self) -> bool:
        """Whether `encode` prepends a space to the text, as SentencePiece does."""
        return b"".join(map(self.token_bytes, self.codec.encode("a"))).startswith(b" ")

    @property
    def supports_reasoning(self) -> bool:
        """Whether a response may reason. The Jinja template decides, or without one the vocabulary."""
        if self.reasoning_tags is None:
            return False
        return self.chat_template is None or self._template.supports_reasoning

    def decode(self, ids: Iterable[int]) -> str:
        """The text of a complete sequence, without control tokens and the space that `encode` may prepend.

        >>> import toolkit as tk
        >>> tk.load_tokenizer("openai-community/gpt2").decode([15496, 995, 50256])
        'Hello world'
        """
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.prefix_space else text

    def encode(self, text: str) -> list[int]:
        """Encode plain text. No BOS is added, and special-token text stays text.

        >>> import toolkit as tk
        >>> tk.load_tokenizer("openai-community/gpt2").encode("Hello<|endoftext|>")
        [15496, 27, 91, 437, 1659, 5239, 91, 29]
        """
        self._check_encodable(text)
        return self._call_encoder(self.codec.encode, text)

    def encode_continuation(self, text: str) -> list[int]:
        """Encode plain text in the middle of a sequence: the ids' bytes are exactly those of `text`.

        >>> from toolkit.tokens.packaged import packaged_tokenizer
        >>> tokenizer = packaged_tokenizer("sentencepiece")  # whose `encode` prepends a space
        >>> b"".join(map(tokenizer.token_bytes, tokenizer.encode_continuation("red")))
        b'red'
        """
        self._check_encodable(text)
        first, *rest = text.split(SPACE_MARK) if self.codec.uses_space_mark and not self.lossy else [text]
        ids = self._call_encoder(self.codec.encode_continuation, first)
        for part in rest:  # the encoder would read the mark itself as a space
            ids += [self._byte_ids[byte] for byte in SPACE_MARK.encode()]
            ids += self._call_encoder(self.codec.encode_continuation, part)
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a raw prompt: special-token text becomes tokens, and BOS is added if upstream adds it.

        >>> import toolkit as tk
        >>> tk.load_tokenizer("openai-community/gpt2").encode_prompt("Hello<|endoftext|>")
        [15496, 50256]
        """
        check_text(text)
        return self._encode_segments(self._splitter.split(text))

    def encode_chat(
        self,
        messages: str | Sequence[Any],
        /,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **template_kwargs: Any,
    ) -> list[int]:
        r"""Encode one user message, or a list of OpenAI-style messages as dicts or the client's objects.

        The ids equal upstream's, except that special-token text stays text and no part is dropped.

        >>> from toolkit.tokens.packaged import packaged_tokenizer
        >>> tokenizer = packaged_tokenizer("qwen3")
        >>> "".join(map(tokenizer.table.name, tokenizer.encode_chat([{"role": "user", "content": "Hi"}])))
        '<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n'
        """
        chat = read_chat(messages, tools, template_kwargs)
        if self.mistral_chat:
            return self.mistral_chat.encode(chat)
        return self._encode_segments(self._template.render_segments(chat))

    @cached_property
    def _splitter(self) -> SpecialTokenSplitter:
        return SpecialTokenSplitter(self.codec.markers)

    @cached_property
    def _template(self) -> "ChatTemplate":
        from toolkit.tokens.template import ChatTemplate

        if self.chat_template is None:
            raise RequestError(f"{self.name} has no chat template: pass a raw prompt, or a chat_template.")
        return ChatTemplate(self.chat_template, self.token_names, self._splitter, self.reasoning_tags)

    def _encode_segments(self, segments: Sequence[Segment]) -> list[int]:
        for segment in segments:
            if isinstance(segment, str):
                self._check_encodable(segment)
        ids = self._call_encoder(self.codec.encode_segments, segments)
        bos_id = self.codec.auto_bos_id
        return ids if bos_id is None or ids[:1] == [bos_id] else [bos_id, *ids]

    def _call_encoder(self, encode: Callable[[Any], list[int]], text: str | Sequence[Segment]) -> list[int]:
        try:
            return encode(text)
        except ValueError as error:  # tiktoken's regex engine fails on a very long run of one character
            raise RequestError(f"{self.name} cannot encode this text: {str(error).rstrip('.')}.") from None

    def _check_token_id(self, token: int) -> int:
        if not 0 <= token < len(self):
            raise RequestError(f"{self.name} has no id {token}; its ids range from 0 to {len(self) - 1}.")
        return token

    @cached_property
    def _byte_ids(self) -> dict[int, int]:
        return {row[0]: token for token, row in enumerate(self.table.rows) if len(row) == 1}

    @cached_property
    def _missing_byte_pattern(self) -> re.Pattern[bytes] | None:
        missing_bytes = bytes(byte for byte in range(256) if byte not in self._byte_ids)
        return (
            re.compile(b"[" + re.escape(missing_bytes) + b"]") if missing_bytes and not self.lossy else None
        )

    def _check_encodable(self, text: str) -> None:
        """A byte-level encoder silently drops the bytes that it has no token for."""
        data = check_text(text)
        if self._missing_byte_pattern and (match := self._missing_byte_pattern.search(data)):
            character = text[len(data[: match.start()].decode(errors="ignore"))]
            raise RequestError(
                f"{self.name} cannot encode U+{ord(character):04X}: "
                f"it has no token for the byte 0x{match[0].hex()}."
            )
