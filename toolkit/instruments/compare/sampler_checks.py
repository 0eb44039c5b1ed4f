"""The sampler stage: whether greedy decoding is greedy, and which temperature the samples follow."""

from collections.abc import Sequence

import numpy as np

from toolkit.instruments.compare.gaps import Floats, compute_margin, get_best_id
from toolkit.instruments.compare.prompt_checks import get_token_names
from toolkit.instruments.compare.results import StageResult
from toolkit.instruments.compare.target import NUM_REFERENCE_LOGPROBS, Generation, TopLogprobs
from toolkit.instruments.token_view import format_count, quote_token
from toolkit.tokens import Tokenizer

TEST_TEMPERATURE = 0.5  # far from 0 and from the usual defaults, and low enough to keep the text valid
MIN_SAMPLED_TOKENS = 16
MIN_LOG_LIKELIHOOD_RATIO = 10.0  # a correct sampler exceeds it about once in 100,000 runs
_ROUND_VALUE_TOLERANCE = 3.0  # in log likelihood
_MAX_TIE_MARGIN = 1e-3
_TEMPERATURES = np.arange(1, 61) / 20  # the lowest stands for greedy decoding


def find_greedy_fault(generations: Sequence[Generation], tokenizer: Tokenizer) -> StageResult | None:
    """Tests each token against the candidate's own logprobs, so rounding cannot cause a finding."""
    for generation in generations:
        ids = generation.token_ids or []
        for token_id, row in zip(ids, generation.top_logprobs, strict=False):
            if (margin := compute_margin(row, token_id)) > _MAX_TIE_MARGIN:
                chosen, best = map(quote_token, get_token_names([token_id, get_best_id(row)], tokenizer))
                detail = f"at temperature=0 it chose {chosen}, {margin:.2g} nats below its own best, {best}"
                return StageResult("sampler", "differs", detail)
        if eos_ids := [token_id for token_id in ids[:-1] if token_id in tokenizer.eos_ids]:
            name = quote_token(tokenizer.table.name(eos_ids[0]))
            return StageResult("sampler", "differs", f"the candidate continues after the EOS token {name}")
    return None


def check_temperature(token_ids: Sequence[int], reference_rows: Sequence[TopLogprobs]) -> StageResult:
    """A likelihood-ratio test of tokens that were requested at TEST_TEMPERATURE."""
    log_likelihoods, sample_count = np.zeros(len(_TEMPERATURES)), 0
    for token_id, row in zip(token_ids, reference_rows, strict=True):
        # The test conditions on the token being among the top ids, so a server's top_k does not bias it.
        top_ids = sorted(row, key=row.__getitem__, reverse=True)[:NUM_REFERENCE_LOGPROBS]
        if token_id in top_ids:
            scaled = np.array([row[top_id] for top_id in top_ids]) / _TEMPERATURES[:, None]
            log_likelihoods += scaled[:, top_ids.index(token_id)] - np.logaddexp.reduce(scaled, axis=1)
            sample_count += 1
    samples = format_count(sample_count, "token")
    if sample_count < MIN_SAMPLED_TOKENS:
        return StageResult(
            "sampler", "same", "greedy decoding agrees; too few samples to test the temperature"
        )
    if _get_deficit(log_likelihoods, TEST_TEMPERATURE) < MIN_LOG_LIKELIHOOD_RATIO:
        return StageResult("sampler", "same", f"{samples} fit the requested temperature={TEST_TEMPERATURE}")
    estimate = round(float(_TEMPERATURES[log_likelihoods.argmax()]), 1)
    for round_value in (1.0, 0.0):  # what a server that ignores the field most often uses
        if _get_deficit(log_likelihoods, round_value) < _ROUND_VALUE_TOLERANCE:
            estimate = round_value
    detail = f"{samples} do not fit the requested temperature={TEST_TEMPERATURE}"
    return StageResult("sampler", "differs", detail, {"temperature": estimate})


def _get_deficit(log_likelihoods: Floats, temperature: float) -> float:
    return float(log_likelihoods.max() - log_likelihoods[np.abs(_TEMPERATURES - temperature).argmin()])
