"""The stand-in device replays recordings through the real engine. Its times are not asserted."""

import pytest

pytest.importorskip("triton")

from toolkit.bench.gpu.scripted_answers import build_answer
from toolkit.bench.host_time import Recording, Scenario, measure_scenario
from toolkit.bench.workloads import extract


def test_large_batch_needs_a_bitmask_only_where_no_candidate_is_allowed():
    """`measure_scenario` raises if an output differs from its recording."""
    request = extract(0)
    text = build_answer(request.user)
    ranks = {text.index(' "age"') + 7: 3, text.index("}") - 4: 20}
    result = measure_scenario(Scenario("extract", 100, 0), [Recording(request, text, ranks)], 100)
    assert result.tokens_per_step > 1.2 and 0 < result.bitmasks_per_step < 15
