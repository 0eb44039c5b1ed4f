"""A summary table of the three bugs."""

from typing import Any

import pandas as pd

from toolkit.engine.engine import Engine
from toolkit.errors import EngineError
from toolkit.faults.recordings import CAR_REQUEST, LOGPROBS_REQUEST
from toolkit.faults.versions import GRAMMAR, LOGPROBS, OURS, STREAMING

# With no reasoning parser the constraint applies from the first token, even to a reasoning model.
_GREEDY_WITHOUT_REASONING: dict[str, Any] = {"temperature": 0, "reasoning_parser": "none"}


def three_bugs(engine: Engine) -> pd.DataFrame:
    """Run each bug's request on `engine` with the faulty hooks and with the default ones.

    >>> import toolkit as tk
    >>> with tk.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", progress=False) as engine:
    ...     three_bugs(engine).loc["logprobs (vLLM 0.8.5)", "faulty"]
    'KeyError: 2'
    """
    bugs = {
        "structured output (vLLM 0.8.2)": (_run_structured_output, GRAMMAR["0.8.2"], GRAMMAR[OURS]),
        "logprobs (vLLM 0.8.5)": (_run_logprobs, LOGPROBS["0.8.5"], LOGPROBS[OURS]),
        "stream chunks (vLLM 0.8.5)": (_run_streaming, STREAMING["0.8.5"], STREAMING[OURS]),
    }
    results = {
        name: [run(engine.with_seams(seams)) for seams in variants] for name, (run, *variants) in bugs.items()
    }
    return pd.DataFrame.from_dict(results, orient="index", columns=["faulty", "fixed"])


def _run_structured_output(engine: Engine) -> str:
    reply = engine.chat(**CAR_REQUEST, **_GREEDY_WITHOUT_REASONING, max_tokens=40)
    return _escape_unprintable(reply.text) + ("…" if reply.finish_reason == "length" else "")


def _run_logprobs(engine: Engine) -> str:
    # The report's schema allows any JSON. The bug occurs at EOS, so request a short output.
    request: dict[str, Any] = LOGPROBS_REQUEST | {"json_schema": {"type": "boolean"}}
    try:
        last_token = engine.chat(**request, **_GREEDY_WITHOUT_REASONING).tokens[-1]
    except EngineError as error:
        return f"{type(error.__cause__).__name__}: {error.__cause__}"
    return f"{last_token.name} has logprob {last_token.logprob:g}"


def _run_streaming(engine: Engine) -> str:
    # A model without reasoning cannot show a split <think>, but the same policy splits its words.
    request: dict[str, Any] = {"choices": ["Okay, the user said hello."], "stop": ["<|im_end|>"]}
    chunks = engine.stream("Hello!", **request, **_GREEDY_WITHOUT_REASONING, fast_forward=False)
    return "|".join(chunk.text for chunk in chunks if chunk.text)


def _escape_unprintable(text: str) -> str:
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )
