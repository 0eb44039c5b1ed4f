"""Token records in the three logprobs formats: chat, completion and vLLM's prompt_logprobs."""

from collections.abc import Callable, Sequence

from toolkit.output.records import Token
from toolkit.output.utf8 import decode_utf8_prefix, is_one_character
from toolkit.protocol.errors import Json

TokenFormatter = Callable[[Token], str]


def get_token_name(token: Token) -> str:
    return token.name


def format_token_id(token: Token) -> str:
    return f"token_id:{token.id}"


def build_chat_logprobs(tokens: Sequence[Token], format_token: TokenFormatter) -> Json:
    def build_entry(token: Token) -> Json:
        return {"token": format_token(token), "logprob": token.logprob, "bytes": list(token.bytes)}

    content = [build_entry(token) | {"top_logprobs": list(map(build_entry, token.top))} for token in tokens]
    return {"content": content, "refusal": None}


def build_completion_logprobs(
    tokens: Sequence[Token], text_offsets: list[int], format_token: TokenFormatter
) -> Json:
    return {
        "tokens": [format_token(token) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            None if token.logprob is None else _build_top_logprobs(token, format_token) for token in tokens
        ],
        "text_offset": text_offsets,
        "bytes": [list(token.bytes) for token in tokens],
    }


def build_prompt_logprobs(tokens: Sequence[Token]) -> list[Json | None]:
    """For each prompt token but the first, its logprob and the top logprobs, keyed by token id."""
    return [
        None
        if token.logprob is None
        else {
            str(entry.id): {"logprob": entry.logprob, "decoded_token": entry.name, "bytes": list(entry.bytes)}
            for entry in _list_with_top_tokens(token)
        }
        for token in tokens
    ]


def _list_with_top_tokens(token: Token) -> list[Token]:
    return [token, *(top_token for top_token in token.top if top_token.id != token.id)]


def _build_top_logprobs(token: Token, format_token: TokenFormatter) -> dict[str, float | None]:
    """This format is keyed by strings. If two ids share a name, the second is keyed by its id."""
    logprobs: dict[str, float | None] = {}
    for entry in _list_with_top_tokens(token):
        key = format_token(entry)
        logprobs[format_token_id(entry) if key in logprobs else key] = entry.logprob
    return logprobs


class TextOffsetTracker:
    """Computes the character offset of each token, in a text that arrives in chunks."""

    def __init__(self, partial_character: bytes = b"", start_offset: int = 0) -> None:
        """`partial_character` holds the bytes of the text's first character that precede its first token."""
        self._partial_character = partial_character
        self._offset = self._text_length = start_offset

    def compute_offsets(
        self, tokens: Sequence[Token], text: str, *, has_control_names: bool = False
    ) -> list[int]:
        """`has_control_names` means that `text` contains its control tokens' names, as a text prompt does."""
        offsets, chunk_start = [], self._text_length
        self._text_length += len(text)
        for token in tokens:
            if self._partial_character and not is_one_character(self._partial_character + token.bytes[:1]):
                self._offset, self._partial_character = self._offset + 1, b""  # it was decoded as U+FFFD
            offsets.append(min(self._offset, self._text_length))  # a stop string's tokens are past the end
            token_text, self._partial_character = decode_utf8_prefix(self._partial_character + token.bytes)
            if (
                has_control_names
                and not token.bytes
                and text.startswith(token.name, self._offset - chunk_start)
            ):
                token_text = token.name
            elif token_text.startswith(" ") and not text.startswith(token_text, self._offset - chunk_start):
                token_text = token_text[1:]  # SentencePiece's dummy prefix
            self._offset += len(token_text)
        return offsets
