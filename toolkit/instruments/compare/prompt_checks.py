"""The stages that turn a request into token ids: the chat template and the tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from toolkit.errors import RequestError
from toolkit.instruments.compare.prompts import TOKENIZER_TEXTS, build_user_prompt
from toolkit.instruments.compare.results import SettingValue, Stage, StageResult
from toolkit.instruments.compare.target import ChatPrompt, Generation, Prompt, Sampling, Target
from toolkit.instruments.diff.text import get_common_prefix_length, load_edge_case_texts
from toolkit.instruments.token_view import format_count, quote_token, truncate_text
from toolkit.tokens import Tokenizer
from toolkit.tokens.gguf_codecs import iter_pre_tokenizer_variants

NUM_CONTEXT_TOKENS = 3
NUM_EXCERPT_TOKENS = 12


@dataclass(frozen=True)
class EncodedPrompt:
    """Both sides' encoding of one prompt. A server may report only the length of its own, or nothing."""

    prompt: Prompt
    expected_ids: list[int]
    ids: list[int] | None
    token_count: int | None

    @property
    def count_difference(self) -> int:
        return 0 if self.token_count is None else self.token_count - len(self.expected_ids)

    @property
    def differs(self) -> bool:
        return self.count_difference != 0 or self.ids not in (None, self.expected_ids)


def compare_encoding(
    candidate: Target, reference: Target, prompt: Prompt, generation: Generation | None
) -> EncodedPrompt:
    """A server's /tokenize can differ from its generation route, so `generation` takes precedence."""
    ids = generation.prompt_ids if generation else None
    count = generation.prompt_token_count if generation else None
    if ids is None:
        ids = candidate.encode(prompt)
        if ids is not None and count not in (None, len(ids)):
            ids = None
    return EncodedPrompt(prompt, reference.encode_as_reference(prompt), ids, len(ids) if ids else count)


def encode_test_texts(candidate: Target, reference: Target) -> list[EncodedPrompt]:
    """Uses /tokenize, or else one-token completions, or else one-token chats."""
    tokenizer = reference.tokenizer
    if candidate.encode(TOKENIZER_TEXTS[0]) is not None:
        texts = [*TOKENIZER_TEXTS, *load_edge_case_texts()]
        encodings = [
            compare_encoding(candidate, reference, text, None)
            for text in texts
            if _is_plain_text(text, tokenizer) and _is_plain_text(text, candidate.tokenizer)
        ]
        return [encoding for encoding in encodings if encoding.ids]
    texts = [text for text in TOKENIZER_TEXTS if _is_plain_text(text, tokenizer)]
    for prompts in (texts, [build_user_prompt(text, tokenizer) for text in texts]):
        encodings = []
        for prompt in prompts:
            if (generation := candidate.generate(prompt, Sampling(max_tokens=1))) is None:
                break
            encodings.append(compare_encoding(candidate, reference, prompt, generation))
        if encodings := [encoding for encoding in encodings if encoding.token_count]:
            return encodings
    return []


def has_other_vocabulary(encodings: Sequence[EncodedPrompt], tokenizer: Tokenizer) -> bool:
    """Whether the candidate's ids mean other text. Normalization cannot explain that for most texts."""
    known = [encoding for encoding in encodings if encoding.ids and isinstance(encoding.prompt, str)]
    mismatch_count = sum(
        _render(encoding.ids or [], tokenizer).strip() != _render(encoding.expected_ids, tokenizer).strip()
        for encoding in (_strip_bos(encoding, tokenizer) for encoding in known)
    )
    return 2 * mismatch_count > len(known)


def check_tokenizer(
    texts: Sequence[EncodedPrompt], prompts: Sequence[EncodedPrompt], tokenizer: Tokenizer
) -> StageResult:
    """`texts` are those of `encode_test_texts`, and `prompts` those of the generations."""
    if has_other_vocabulary(texts, tokenizer):
        return _describe_difference("tokenizer", "the vocabularies differ", texts[0], tokenizer)
    raw = [encoding for encoding in (*texts, *prompts) if isinstance(encoding.prompt, str)]
    for encoding in raw:
        if bos_fault := _describe_bos_fault(encoding, tokenizer):
            return _describe_difference("tokenizer", bos_fault, encoding, tokenizer)
    # In a chat, the tokenizer is at fault if the text is equal and the ids are not.
    differing = [encoding for encoding in raw if encoding.ids and encoding.differs]
    differing += [encoding for encoding in (*texts, *prompts) if _is_retokenized_chat(encoding, tokenizer)]
    if differing:
        total = format_count(len(texts) + len(prompts), "text")
        shortest = min(differing, key=lambda encoding: len(encoding.expected_ids))
        detail = f"the candidate splits {len(differing)} of {total} into other tokens"
        result = _describe_difference("tokenizer", detail, shortest, tokenizer)
        return replace(result, setting=_fit_pre_tokenizer(raw, tokenizer))
    if not texts:
        return StageResult("tokenizer", "not tested", "the candidate reports neither token ids nor counts")
    return _check_token_counts(texts)


def check_chat_template(
    prompts: Sequence[EncodedPrompt], tokenizer_result: StageResult, tokenizer: Tokenizer
) -> StageResult:
    chats = [encoding for encoding in prompts if isinstance(encoding.prompt, ChatPrompt)]
    if not (measured := [encoding for encoding in chats if encoding.token_count]):
        reason = "the candidate reports neither token ids nor counts" if chats else "no prompt is a chat"
        return StageResult("chat_template", "not tested", reason)
    has_tokenizer_fault = tokenizer_result.verdict == "differs"
    for encoding in measured:
        bos_fault = _describe_bos_fault(encoding, tokenizer)
        if bos_fault and not (has_tokenizer_fault and "BOS" in tokenizer_result.detail):
            return _describe_difference("chat_template", f"{bos_fault} in a chat", encoding, tokenizer)
        if (
            encoding.ids
            and encoding.differs
            and not bos_fault
            and not _is_retokenized_chat(encoding, tokenizer)
        ):
            detail = "the candidate renders a chat as other text"
            return _describe_difference("chat_template", detail, encoding, tokenizer)
    counted = [encoding for encoding in measured if encoding.ids is None]
    if differing := [encoding for encoding in counted if encoding.differs]:
        if has_tokenizer_fault:
            return StageResult("chat_template", "not tested", "the tokenizer changes the token counts")
        return StageResult("chat_template", "differs", _describe_counts(differing, counted, "chat"))
    evidence = "token counts" if counted else "text"
    return StageResult("chat_template", "same", f"equal {evidence} in {format_count(len(measured), 'chat')}")


def build_excerpts(expected: Sequence[str], received: Sequence[str]) -> tuple[list[str], list[str]]:
    """The items of each side around their first difference."""
    start = max(get_common_prefix_length(list(expected), list(received)) - NUM_CONTEXT_TOKENS, 0)
    return list(expected[start:][:NUM_EXCERPT_TOKENS]), list(received[start:][:NUM_EXCERPT_TOKENS])


def get_token_names(ids: Sequence[int], tokenizer: Tokenizer) -> list[str]:
    return [
        tokenizer.table.name(token_id) if token_id < len(tokenizer) else f"<id {token_id}>"
        for token_id in ids
    ]


def _check_token_counts(texts: Sequence[EncodedPrompt]) -> StageResult:
    counted = [encoding for encoding in texts if encoding.ids is None]
    if not counted:
        return StageResult("tokenizer", "same", f"equal ids for {format_count(len(texts), 'text')}")
    # Through chats, a constant difference is the template's.
    offset = counted[0].count_difference if isinstance(counted[0].prompt, ChatPrompt) else 0
    if differing := [encoding for encoding in counted if encoding.count_difference != offset]:
        return StageResult("tokenizer", "differs", _describe_counts(differing, counted, "text"))
    return StageResult("tokenizer", "same", f"equal token counts for {format_count(len(texts), 'text')}")


def _describe_counts(differing: Sequence[EncodedPrompt], measured: Sequence[EncodedPrompt], noun: str) -> str:
    first = differing[0]
    if len(differing) == len(measured) and {item.count_difference for item in measured} in ({1}, {-1}):
        change, fault = ("more", "an extra") if first.count_difference > 0 else ("fewer", "a missing")
        return f"every {noun} has one token {change} than in the reference, as with {fault} BOS"
    example = quote_token(truncate_text(first.prompt, 40)) if isinstance(first.prompt, str) else "one"
    return (
        f"the token count differs for {len(differing)} of {format_count(len(measured), noun)}: {example} has "
        f"{first.token_count} tokens, and {len(first.expected_ids)} in the reference"
    )


def _describe_bos_fault(encoding: EncodedPrompt, tokenizer: Tokenizer) -> str | None:
    """A description, if the number of leading BOS tokens is the only difference."""
    if not encoding.ids or not encoding.differs or _strip_bos(encoding, tokenizer).differs:
        return None
    if encoding.count_difference < 0:
        return "the candidate omits BOS"
    return f"the candidate {'doubles' if encoding.expected_ids[0] == tokenizer.bos_id else 'adds'} BOS"


def _strip_bos(encoding: EncodedPrompt, tokenizer: Tokenizer) -> EncodedPrompt:
    expected_ids, ids = (
        ids[get_common_prefix_length(ids, [tokenizer.bos_id] * len(ids)) :]
        for ids in (encoding.expected_ids, encoding.ids or [])
    )
    return EncodedPrompt(encoding.prompt, expected_ids, ids, len(ids))


def _is_retokenized_chat(encoding: EncodedPrompt, tokenizer: Tokenizer) -> bool:
    if not (isinstance(encoding.prompt, ChatPrompt) and encoding.ids and encoding.differs):
        return False
    return _render(encoding.ids, tokenizer) == _render(encoding.expected_ids, tokenizer)


def _render(ids: Sequence[int], tokenizer: Tokenizer) -> bytes:
    rows = tokenizer.table.rows
    pairs = zip(ids, get_token_names(ids, tokenizer), strict=True)
    text = b"".join((token_id < len(rows) and rows[token_id]) or name.encode() for token_id, name in pairs)
    # Tokenizers disagree on whether the text after a special token gets the prefix space.
    return text.replace(b"> ", b">").replace(b"] ", b"]") if tokenizer.prefix_space else text


def _describe_difference(
    stage: Stage, detail: str, encoding: EncodedPrompt, tokenizer: Tokenizer
) -> StageResult:
    names = (get_token_names(ids, tokenizer) for ids in (encoding.expected_ids, encoding.ids or []))
    return StageResult(stage, "differs", detail, {}, *build_excerpts(*names))


def _fit_pre_tokenizer(encodings: Sequence[EncodedPrompt], tokenizer: Tokenizer) -> dict[str, SettingValue]:
    """The first of llama.cpp's pre-tokenizers that reproduces all the candidate's ids."""
    known = [_strip_bos(encoding, tokenizer) for encoding in encodings if encoding.ids]
    if any(encoding.differs for encoding in known):
        for name, encode in iter_pre_tokenizer_variants(tokenizer.codec):
            if all(encode(str(encoding.prompt)) == encoding.ids for encoding in known):
                return {"pre_tokenizer": name}
    return {}


def _is_plain_text(text: str, tokenizer: Tokenizer) -> bool:
    try:
        tokenizer.encode(text)
    except RequestError:  # the vocabulary has no token for one of its bytes
        return False
    return bool(text) and not any(marker in text for marker in tokenizer.codec.markers)
