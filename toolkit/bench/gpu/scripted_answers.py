"""Makes random weights write the correct `extract` answers.

Random weights fill every string up to its `maxLength`, so their fraction of forced tokens and their draft
acceptance say nothing about a trained model. The forward pass still runs in full.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch.utils.hooks import RemovableHandle

from toolkit.engine.engine import Engine
from toolkit.engine.outputs import SchedulerOutput
from toolkit.engine.request import Request

SCRIPTED_LOGIT = 100.0  # above any logit of the random weights, which have unit variance
PERSON_PATTERN = re.compile(
    r"(?:Record \d+\. )?(?P<summary>(?P<name>.+?) is (?P<age>\d+) years old and lives in (?P<city>.+?)\.) "
    r".+? works in the (?P<department>\w+) department at (?P<company>.+?) and has (?P<years>\d+) years"
)


def build_answer(paragraph: str) -> str:
    """The JSON that the workload asks for. The summary is the paragraph's first sentence."""
    person = PERSON_PATTERN.match(paragraph)
    assert person is not None
    return json.dumps(
        {
            "name": person["name"],
            "age": int(person["age"]),
            "city": person["city"],
            "company": person["company"],
            "department": person["department"],
            "years_experience": int(person["years"]),
            "is_remote": "fully remote" in paragraph,
            "summary": person["summary"],
        }
    )


def encode_answer(engine: Engine, request: Request, answer: str) -> list[int]:
    """The prompt's ids, then the answer's as the request's grammar tokenizes it, then EOS."""
    assert request.output_grammar is not None
    matcher, token_ids = request.output_grammar.matcher(), list(request.prompt_ids)
    while answer:
        for token_id in matcher.forced_tokens() or engine.tokenizer.encode_continuation(answer)[:1]:
            matcher.accept_token(token_id)
            token_ids.append(token_id)
            answer = answer.removeprefix(engine.table.rows[token_id].decode())
    return [*token_ids, request.eos_id]


@contextmanager
def script_logits(engine: Engine, scripts: Mapping[Request, list[int]]) -> Iterator[None]:
    """Within the block, each request's next token in `scripts` has the highest logit."""

    def raise_scripted_logits(scheduler_output: SchedulerOutput, logits: torch.Tensor) -> None:
        row_indices: list[int] = []
        token_ids: list[int] = []
        for row, (sequence, position) in enumerate(scheduler_output.iter_logits_rows()):
            if position < len(script := scripts[sequence.request]):
                row_indices.append(row)
                token_ids.append(script[position])
        indices = torch.tensor([row_indices, token_ids], dtype=torch.int64, pin_memory=logits.is_cuda)
        rows, columns = indices.to(logits.device, non_blocking=True)
        with torch.inference_mode():
            logits.index_put_((rows, columns), logits.new_full((), SCRIPTED_LOGIT))

    # Unlike a forward hook, it reads no output token, so steps still overlap.
    with RemovableHandle(engine.core.position_hooks) as handle:
        engine.core.position_hooks[handle.id] = raise_scripted_logits
        yield
