"""`Engine.score_candidates`: the prompt is computed once, and each candidate forks from its KV cache."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from toolkit.engine.base_engine import BaseEngine
from toolkit.engine.input_processor import Messages, Prompt
from toolkit.engine.options import Options
from toolkit.engine.request import Request
from toolkit.errors import RequestError
from toolkit.output.records import Reply

if TYPE_CHECKING:
    import pandas as pd

MAX_CANDIDATES = 10_000
MAX_CANDIDATE_CHARACTERS = 4_000_000  # in total
MAX_FORK_TOKENS = 2**23  # each fork copies the prompt's ids, so this bounds one batch of forks to 64 MiB


def score_candidates(
    engine: BaseEngine,
    prompt: Prompt | Messages,
    candidates: Sequence[str],
    chat_template_kwargs: Mapping[str, Any] | None,
) -> "pd.DataFrame":
    import pandas as pd

    texts = _read_candidates(candidates)
    spaces = ""
    if isinstance(prompt, str) and prompt.strip(" "):
        # Tokenizers attach a space to the word after it, so a model rarely sees it as a token of its own.
        prompt, spaces = prompt.rstrip(" "), prompt[len(prompt.rstrip(" ")) :]
    candidate_ids = [engine.tokenizer.encode_continuation(spaces + text) for text in texts]
    is_chat = isinstance(prompt, Sequence) and any(not hasattr(item, "__index__") for item in prompt[:1])
    prepare: Any = engine.prepare_chat if is_chat and not isinstance(prompt, str) else engine.prepare
    request = prepare(
        prompt, max_tokens=max(map(len, candidate_ids)), chat_template_kwargs=chat_template_kwargs
    )

    prompt_ids = request.prompt_ids
    first_logprobs: list[float] = []

    def read_first_logprobs(logits: torch.Tensor) -> None:
        first_logprobs[:] = logits.float().log_softmax(0)[[ids[0] for ids in candidate_ids]].tolist()

    prefix_request = request.derive_scoring_request(
        prompt_ids,
        Options(logprobs=0),
        max_tokens=1,
        shared_prefix_length=len(prompt_ids),
        on_logits=read_first_logprobs,
    )
    engine.run([prefix_request])
    # A candidate of one token needs no further forward pass.
    later_logprobs = _score_forks(engine, request, [tuple(ids) for ids in candidate_ids if len(ids) > 1])
    logprobs = [
        first + later_logprobs.get(tuple(ids), 0)
        for first, ids in zip(first_logprobs, candidate_ids, strict=True)
    ]
    return pd.DataFrame(
        {
            "candidate": texts,
            "logprob": logprobs,
            "token_count": list(map(len, candidate_ids)),
            "probability": torch.tensor(logprobs, dtype=torch.float64).softmax(0).tolist(),
        }
    )


def _score_forks(
    engine: BaseEngine, request: Request, candidate_ids: list[tuple[int, ...]]
) -> dict[tuple[int, ...], float]:
    """For each distinct candidate, the logprob of its tokens after the first."""
    prompt_ids, logprobs = request.prompt_ids, dict[tuple[int, ...], float]()
    distinct_ids, batch_size = list(dict.fromkeys(candidate_ids)), max(MAX_FORK_TOKENS // len(prompt_ids), 1)
    for start in range(0, len(distinct_ids), batch_size):
        batch = distinct_ids[start : start + batch_size]
        forks = [
            request.derive_scoring_request(
                [*prompt_ids, *ids],
                Options(prompt_logprobs=0),
                max_tokens=0,
                first_reported_position=len(prompt_ids) + 1,
                shared_prefix_length=len(prompt_ids),
            )
            for ids in batch
        ]
        logprobs.update(zip(batch, map(_sum_prompt_logprobs, engine.run(forks)), strict=True))
    return logprobs


def _read_candidates(candidates: Any) -> list[str]:
    if isinstance(candidates, str | bytes | Mapping) or not hasattr(candidates, "__len__"):
        raise RequestError(f"candidates must be a list of texts, not a {type(candidates).__name__}.")
    if not 0 < len(candidates) <= MAX_CANDIDATES:
        raise RequestError(f"candidates must have 1 to {MAX_CANDIDATES:,} texts, not {len(candidates):,}.")
    for index, candidate in enumerate(candidates):
        if not (isinstance(candidate, str) and candidate):
            raise RequestError(f"Candidate {index} must be a non-empty text, not {candidate!r:.80}.")
    if sum(map(len, candidates)) > MAX_CANDIDATE_CHARACTERS:
        raise RequestError(f"candidates must have at most {MAX_CANDIDATE_CHARACTERS:,} characters in total.")
    return list(map(str, candidates))


def _sum_prompt_logprobs(reply: Reply) -> float:
    """The prompt's first token has no logprob, and only the requested positions follow it."""
    return sum(token.logprob or 0.0 for token in reply.prompt_tokens or ())
