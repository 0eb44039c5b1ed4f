"""Assigns each HTTP request its scope in the prefix cache, so that a cache hit reveals no other prompt."""

import json
import operator
import secrets
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from itertools import compress, count, takewhile
from typing import TYPE_CHECKING, Any

from toolkit.engine.cache_scope import CacheScope
from toolkit.errors import RequestError
from toolkit.output.records import Chunk
from toolkit.protocol.errors import Json
from toolkit.protocol.generation import GenerationRequest
from toolkit.tokens.messages import REASONING_KEYS, read_chat

if TYPE_CHECKING:
    from toolkit.tokens import Tokenizer

MAX_RESPONSE_COUNT = 65_536  # the latest responses that a conversation can continue from; about 15 MB
MAX_SYSTEM_PROMPT_COUNT = 128
MAX_TURN_HEADER_TOKENS = 4
# Leading whitespace can merge with the last token before it.
_PROBE_TURNS = [*([("user", text)] for text in ("a", "0", "\n\n  a")), [("assistant", "a"), ("user", "a")]]


@dataclass(frozen=True)
class ScopeGrant:
    scope: CacheScope
    on_choice_finished: Callable[[Chunk], None] | None = None  # takes the choice's output as one chunk


@dataclass
class _SystemPromptEntry:
    token_ids: "array[int] | None" = None  # a list would take nine times the memory


class CacheScopes:
    """Thread-safe."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._salt_by_response: OrderedDict[bytes, bytes] = OrderedDict()
        self._response_lock = threading.Lock()
        # Keyed by a hash, so that the cache retains no request body.
        self._get_system_prompt_entry = lru_cache(MAX_SYSTEM_PROMPT_COUNT)(lambda key: _SystemPromptEntry())

    def grant_scope(
        self, client: Sequence[Any], request: GenerationRequest, prompt_ids: list[int]
    ) -> ScopeGrant:
        """`client` identifies the API key and the address. `prompt_ids` is used only for a chat."""
        if any(name not in (None, "") for name in request.cache_scope_names):
            return ScopeGrant(CacheScope(_hash_json("named", client, request.cache_scope_names)))
        salt = secrets.token_bytes(32)
        if request.messages is None:
            return ScopeGrant(CacheScope(salt))

        messages = read_chat(
            request.messages, None, {}
        ).messages  # normalized, as the chat template gets them
        tools = request.options.get("tools") or None
        template_kwargs = request.options.get("chat_template_kwargs", {})
        history_hash = _hash_json("chat", client, tools, template_kwargs)
        system_messages = list(takewhile(lambda message: message["role"] == "system", messages))
        prefix_salt = _hash_json(history_hash.hex(), system_messages)

        entry = self._get_system_prompt_entry(prefix_salt)
        system_ids = entry.token_ids
        if system_ids is None or not _starts_with(prompt_ids, system_ids):  # a template may write the date
            system_ids = array("i", self._encode_system_prompt(system_messages, tools, template_kwargs))
            # All or nothing, since the position at which a prompt diverges would depend on its user text.
            if _starts_with(prompt_ids, system_ids):
                entry.token_ids = system_ids  # so an entry fits the context, even if its prompt was truncated
            else:
                del system_ids[:]

        # Earlier turns' salts are read-only, or a client that knows an earlier turn could probe this one.
        inherited_salts = []
        for message in messages:
            if message["role"] == "assistant":
                message = _remove_reasoning(message)
                call_ids = [call.get("id") for call in message.get("tool_calls", ())]
                response_hash = _hash_response(history_hash, message["content"], call_ids)
                inherited_salts.append(self._get_response_salt(response_hash))
            history_hash = _hash_json(history_hash.hex(), message)

        def record_response(response: Chunk) -> None:
            call_ids = [call.id for call in response.tool_calls]
            if response.text.strip() or call_ids:  # any client could claim an empty response
                self._store_response_salt(_hash_response(history_hash, response.text, call_ids), salt)

        scope = CacheScope(salt, tuple(filter(None, inherited_salts)), prefix_salt, len(system_ids))
        is_enumerable = request.options.get("choices") is not None  # so such a response proves nothing
        return ScopeGrant(scope, None if is_enumerable else record_response)

    def _get_response_salt(self, response_hash: bytes) -> bytes | None:
        with self._response_lock:
            return self._salt_by_response.get(response_hash)

    def _store_response_salt(self, response_hash: bytes, salt: bytes) -> None:
        with self._response_lock:
            self._salt_by_response[response_hash] = salt
            self._salt_by_response.move_to_end(response_hash)
            if len(self._salt_by_response) > MAX_RESPONSE_COUNT:
                self._salt_by_response.popitem(last=False)

    def _encode_system_prompt(
        self, system_messages: list[Json], tools: list[Json] | None, template_kwargs: Json
    ) -> list[int]:
        """The leading ids that the system messages and tools determine: those that other chats share.

        They are shared up to the last token, so none may depend on the role or the text that follows.
        """
        template_kwargs = template_kwargs | {"add_generation_prompt": True, "continue_final_message": False}
        prompts = []
        for turns in _PROBE_TURNS:
            chat = [*system_messages, *({"role": role, "content": text} for role, text in turns)]
            with suppress(RequestError):  # the template may reject such a minimal chat
                prompts.append(self._tokenizer.encode_chat(chat, tools, **template_kwargs))
        prefixes = [_find_common_prefix(prompts[0], prompt) for prompt in prompts[1:]]
        # A larger difference means that the template moves the system prompt, as Mistral's does.
        min_length = max(map(len, prefixes), default=0) - MAX_TURN_HEADER_TOKENS
        return min((prefix for prefix in prefixes if len(prefix) >= min_length), key=len, default=[])


def _remove_reasoning(message: Json) -> Json:
    """Clients drop the reasoning of earlier turns, so a response is identified without it."""
    content = message["content"]
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": content}


def _starts_with(token_ids: list[int], prefix: "array[int]") -> bool:
    return token_ids[: len(prefix)] == prefix.tolist()


def _find_common_prefix(first: Sequence[int], second: Sequence[int]) -> list[int]:
    mismatch_indices = compress(count(), map(operator.ne, first, second))
    return list(first[: next(mismatch_indices, len(second))])


def _hash_json(*values: Any) -> bytes:
    return sha256(json.dumps(values, sort_keys=True).encode()).digest()


def _hash_response(history_hash: bytes, text: str, call_ids: Iterable[Any]) -> bytes:
    """Covers the fields that clients return unchanged. Call ids are random, so they cannot be guessed."""
    return _hash_json(history_hash.hex(), text.strip(), list(call_ids))
