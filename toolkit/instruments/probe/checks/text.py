"""Detokenization: the text, the stream and the usage counts agree."""

from toolkit.instruments.probe.check import check
from toolkit.instruments.probe.errors import Inconclusive, Unsupported
from toolkit.instruments.probe.session import Session

MULTIBYTE_TEXT = "a🦊b齉c"
SENTENCE = "north south east west, then home across the harbour"
RARE_CHARACTER = "𐍈"  # four UTF-8 bytes, and not a single token in any vocabulary


def _require_byte_tokens(session: Session) -> None:
    if len(session.tokenize("a" + RARE_CHARACTER).ids) <= len(session.tokenize("a").ids) + 1:
        raise Unsupported("this tokenizer does not split characters into bytes")


@check(
    name="split-characters",
    cause="Each token is decoded separately, or the grammar lacks the bytes of partial characters.",
    workaround="Do not stream; if the unstreamed output is also wrong, choose another grammar backend.",
)
def check_split_characters(session: Session) -> str:
    """Characters that span several tokens are decoded intact, streamed and unstreamed."""
    for stream in (False, True):
        response = session.force(MULTIBYTE_TEXT, stream=stream).finished()
        if session.way.read(response.text) != MULTIBYTE_TEXT:
            raise response.failure(repr(MULTIBYTE_TEXT), repr(response.chunk_texts))
    return f"{MULTIBYTE_TEXT} is decoded intact"


@check(
    name="invalid-bytes",
    cause="The streaming and non-streaming detokenizers handle invalid UTF-8 differently.",
    workaround="Do not stream, and retry on an error.",
)
def check_invalid_bytes(session: Session) -> str:
    """Invalid UTF-8 decodes to the same text streamed and unstreamed, without an error."""
    _require_byte_tokens(session)
    logit_bias = session.build_logit_bias(RARE_CHARACTER)
    unstreamed, streamed = (
        session.chat(max_tokens=4, stream=stream, **logit_bias).served() for stream in (False, True)
    )
    if unstreamed.text and "\ufffd" not in unstreamed.text + streamed.text:
        raise Unsupported("logit_bias has no effect")
    if streamed.text != unstreamed.text:
        raise streamed.failure(repr(unstreamed.text), repr(streamed.text))
    return f"both return {unstreamed.text!r}"


@check(
    name="prompt-inside-character",
    cause="The detokenizer restarts from the prompt's first token when the prompt ends inside a character.",
    workaround="End a prompt of token ids at a character boundary.",
)
def check_prompt_inside_character(session: Session) -> str:
    """A prompt that ends inside a character is not repeated in the completion."""
    _require_byte_tokens(session)
    prefix = "Zanzibar quokka"  # longer than any single token
    token_ids = session.tokenize(f"{prefix} {RARE_CHARACTER}").ids
    logit_bias = session.build_logit_bias(RARE_CHARACTER)
    response = session.complete(token_ids[:-1], max_tokens=1, stream=True, **logit_bias).served()
    if prefix in response.text:
        raise response.failure("only generated text", repr(response.text))
    return "only generated text is returned"


@check(
    name="leading-space",
    cause="The completion is decoded without its prompt, so SentencePiece strips its leading space.",
    workaround="Request token ids, and decode them together with the prompt's.",
)
def check_leading_space(session: Session) -> str:
    """A completion keeps its leading space."""
    if not session.way.is_plain_text:
        raise Unsupported("the server can force only JSON")
    response = session.complete("red", max_tokens=16, **session.way.build_fields(" fox")).finished()
    if response.text == "fox":
        raise response.failure("' fox'", "'fox'")
    if response.text != " fox":
        raise Inconclusive("the server did not generate the forced text")
    return "'red' is completed with ' fox'"


@check(
    name="usage-counts",
    cause="Usage is computed from the text or the chunks, not from the tokens.",
    workaround="Count the logprob entries.",
)
def check_usage_counts(session: Session) -> str:
    """Usage totals are consistent and match the logprob entries, streamed and unstreamed."""
    unstreamed = session.force_and_verify(SENTENCE, logprobs=True)
    streamed = session.force_and_verify(
        SENTENCE, logprobs=True, stream=True, stream_options={"include_usage": True}
    )
    if unstreamed.usage is None or streamed.usage is None:
        raise Unsupported("the server reports no usage" + (" in a stream" if unstreamed.usage else ""))
    for response, usage in ((unstreamed, unstreamed.usage), (streamed, streamed.usage)):
        if usage.total_tokens != usage.prompt_tokens + usage.completion_tokens:
            raise response.failure("total_tokens equal to prompt_tokens plus completion_tokens", str(usage))
        if usage.prompt_tokens != unstreamed.usage.prompt_tokens:
            raise response.failure(
                f"{unstreamed.usage.prompt_tokens} prompt tokens, as when unstreamed", str(usage)
            )
        # A server may count EOS without listing it, or the reverse.
        entry_count = len(response.logprob_entries)
        if entry_count and not response.reasoning and abs(usage.completion_tokens - entry_count) > 1:
            raise response.failure(f"{entry_count} completion tokens, one for each logprob entry", str(usage))
    return "the counts agree"
