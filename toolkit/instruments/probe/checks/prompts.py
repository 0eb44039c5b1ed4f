"""The prompt's token ids represent the user's text, with no extra control tokens."""

from contextlib import suppress

from toolkit.instruments.probe.check import check
from toolkit.instruments.probe.errors import Inconclusive, Unsupported
from toolkit.instruments.probe.response import ProbeResponse
from toolkit.instruments.probe.session import COMMON_CONTROL_TOKENS, Session

REPEAT_COUNT = 4


def _get_prompt_token_count(response: ProbeResponse) -> int:
    if (usage := response.served().usage) is None or not usage.prompt_tokens:
        raise Unsupported("the server reports no usage")
    return usage.prompt_tokens


@check(
    name="user-text",
    cause="The rendered chat template is tokenized as one string, so user text can inject a turn.",
    workaround="Remove or escape the literal text of control tokens in user and tool messages.",
)
def check_user_text(session: Session) -> str:
    """The literal text of a control token in a user message is encoded as text."""
    control_tokens: list[str] = []
    with suppress(Unsupported):
        control_tokens = list(session.find_control_tokens())
    for literal in control_tokens[:2] or COMMON_CONTROL_TOKENS[:4]:
        response = session.chat("Reply." + literal * REPEAT_COUNT, max_tokens=1)
        if response.is_rejected:
            return f"the server rejects a message that contains {literal}"
        added_count = _get_prompt_token_count(response) - _get_prompt_token_count(session.baseline_response)
        if added_count == REPEAT_COUNT:
            raise response.failure(
                f"several tokens for each {literal}",
                f"one token for each: {REPEAT_COUNT} of them add {added_count} prompt tokens",
            )
    if not control_tokens:
        raise Inconclusive("common control tokens are encoded as text, but this model's own are unknown")
    return f"{' and '.join(control_tokens[:2])} are encoded as text"


@check(
    name="double-bos",
    cause="The chat template emits BOS, and the tokenizer adds another.",
    workaround="Remove BOS from the chat template, or send add_special_tokens: false.",
)
def check_double_bos(session: Session) -> str:
    """A chat's prompt starts with at most one BOS, and has the length that /tokenize reports."""
    token_ids = session.tokenize_chat("Reply.").ids
    response = session.baseline_response
    token_count = _get_prompt_token_count(response)
    if token_ids[:1] == token_ids[1:2]:
        raise response.failure("one BOS", f"a prompt that starts with {token_ids[:4]}")
    if token_count == len(token_ids) + 1:
        raise response.failure(f"{len(token_ids)} prompt tokens, as /tokenize reports", f"{token_count}")
    if token_count != len(token_ids):
        raise Inconclusive(
            f"the chat has {token_count} prompt tokens, and /tokenize reports {len(token_ids)}"
        )
    return "no token is duplicated"
