"""Find the first stage at which two engines differ."""

import math
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from toolkit.errors import RequestError
from toolkit.instruments.compare.prompts import (
    PromptSource,
    build_default_prompts,
    build_tool_prompt,
    read_prompts,
)
from toolkit.instruments.compare.report import EngineComparison
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.loading import TokenizerSource

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from toolkit.engine.engine import Engine
    from toolkit.instruments.compare.target import Target

type EngineSource = Engine | PreTrainedModel | str | os.PathLike[str]
type PerUrl = str | list[str] | tuple[str, ...] | None


def compare_engines(
    candidate: EngineSource,
    reference: EngineSource,
    prompts: Iterable[PromptSource] | None = None,
    *,
    tokenizer: TokenizerSource | None = None,
    model: PerUrl = None,
    api_key: PerUrl = None,
    seed: int = 0,
    timeout: float = 120,
) -> EngineComparison:
    """Find the first stage at which `candidate` differs from `reference`, and the setting that explains it.

    Args:
        candidate, reference: Each is an `Engine`, a transformers model, a hub id or directory (which
            transformers loads), or the URL of an OpenAI-compatible server.
        prompts: Each is a user's text, a list of messages, an object with `messages`, `tools` and
            `chat_template_kwargs`, or `{"prompt": text}` for a raw prompt.
        tokenizer: The reference's tokenizer. By default it is the model's own; two URLs require it.
        model: The served model's name, or a list with one for each URL. By default, the first listed.
        api_key: A server's key, or a list with one for each URL; "" for none.
        seed: For the requests that test the temperature.
        timeout: Seconds for each HTTP request.

    Returns:
        A report whose `cause` is "chat_template", "tokenizer", "rope", "weights", "sampler",
        "detokenizer", "parser" or None, and whose `setting` holds the value that fits.

    Example:
        report = tk.compare_engines("http://localhost:8000", "HuggingFaceTB/SmolLM2-135M-Instruct")
        print(report.cause, report.setting)
    """
    if not (isinstance(seed, int) and 0 <= seed < 2**30):
        raise RequestError(f"seed must be an integer from 0 to {2**30 - 1}, not {seed!r}.")
    if not (isinstance(timeout, int | float) and timeout > 0 and math.isfinite(timeout)):
        raise RequestError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    for name, source in (("candidate", candidate), ("reference", reference)):
        if not (isinstance(source, str | os.PathLike) or _is_engine(source) or hasattr(source, "generate")):
            raise RequestError(
                f"{name} must be an Engine, a transformers model, a hub id or a URL, "
                f"not a {type(source).__name__}."
            )
    url_count = _is_url(candidate) + _is_url(reference)
    models = _expand_per_url(
        "model", [model] * max(url_count, 1) if isinstance(model, str) else model, url_count
    )
    api_keys = _expand_per_url("api_key", [api_key] if isinstance(api_key, str) else api_key, url_count)
    reference_tokenizer = load_tokenizer(tokenizer) if tokenizer is not None else _find_tokenizer(reference)
    candidate_tokenizer = _find_tokenizer(candidate)
    if (shared_tokenizer := reference_tokenizer or candidate_tokenizer) is None:
        raise RequestError("Neither side has a local tokenizer; pass the model's as `tokenizer`.")
    if prompts is None:
        compared_prompts, tool_prompt = (
            build_default_prompts(shared_tokenizer),
            build_tool_prompt(shared_tokenizer),
        )
    else:
        compared_prompts, tool_prompt = read_prompts(prompts, shared_tokenizer), None

    from toolkit.instruments.compare.comparison import Comparison  # loading a saved report needs no torch

    sides = [(candidate, candidate_tokenizer or shared_tokenizer), (reference, shared_tokenizer)]
    with ExitStack() as stack:
        targets = [
            _connect_to_server(source, side_tokenizer, models.pop(0), api_keys.pop(0), timeout, stack)
            if _is_url(source)
            else _open_local_target(source, side_tokenizer)
            for source, side_tokenizer in sides
        ]
        return Comparison(targets[0], targets[1], seed).run(compared_prompts, tool_prompt)


def _is_url(source: Any) -> bool:
    return isinstance(source, str) and "://" in source


def _is_engine(source: Any) -> bool:
    return hasattr(source, "with_seams")  # not isinstance: importing Engine would import torch


def _expand_per_url(name: str, values: Any, url_count: int) -> list[Any]:
    """One key is never sent to two servers."""
    if values is None:
        return [None] * url_count
    if not isinstance(values, list | tuple) or len(values) != url_count:
        raise RequestError(
            f"{name} needs one value for each side that is a URL, of which there are {url_count}."
        )
    return list(values)


def _find_tokenizer(source: Any) -> Tokenizer | None:
    if _is_engine(source):
        engine_tokenizer: Tokenizer = source.tokenizer
        return engine_tokenizer
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name_or_path", "")
    return load_tokenizer(name) if name and not _is_url(name) else None


def _connect_to_server(
    url: Any, tokenizer: Tokenizer, model: str | None, api_key: str | None, timeout: float, stack: ExitStack
) -> "Target":
    from toolkit.client.endpoint import Endpoint
    from toolkit.client.http_client import HttpClient
    from toolkit.instruments.compare.server_target import ServerTarget

    return ServerTarget(stack.enter_context(HttpClient(Endpoint(url, api_key), timeout)), tokenizer, model)


def _open_local_target(source: Any, tokenizer: Tokenizer) -> "Target":
    from toolkit.instruments.compare.engine_target import EngineTarget
    from toolkit.instruments.compare.transformers_target import TransformersTarget, load_transformers_model

    if _is_engine(source):
        return EngineTarget(source, tokenizer)
    is_loaded = not isinstance(source, str | os.PathLike)
    return TransformersTarget(source if is_loaded else load_transformers_model(source), tokenizer)
