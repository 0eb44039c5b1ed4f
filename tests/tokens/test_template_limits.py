"""Neither a template nor a chat can make rendering run or grow without bound."""

import gc
import json
import tracemalloc
from itertools import count
from types import SimpleNamespace

import pytest

from tests.tokens.chats import create_message, load_with_named_template
from tests.tokens.real import load_with_template
from toolkit.errors import RequestError
from toolkit.tokens import template_limits
from toolkit.tokens.sandbox import compile_template

CONTENTS = "{% for message in messages %}{{ message.content }}{% endfor %}"
NESTED_LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
CHECKS_PER_SECOND = 1000


@pytest.fixture
def clock(monkeypatch):
    """Both clocks advance by a millisecond at each check."""
    ticks, clock = count(), SimpleNamespace(seconds=0)

    def advance_clock():
        clock.seconds = next(ticks) / CHECKS_PER_SECOND
        return clock.seconds

    clock.monotonic, clock.thread_time = advance_clock, lambda: clock.seconds
    monkeypatch.setattr(template_limits, "time", clock)
    return clock


@pytest.mark.parametrize(
    "template",
    [
        NESTED_LOOPS,
        "{% if messages | length > 1 %}" + NESTED_LOOPS + "{% endif %}",  # not in a probe chat
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for n in [60] recursive %}{% if n %}{{ loop([n - 1, n - 1]) }}{% endif %}{% endfor %}",
        "{% block body %}" + NESTED_LOOPS + "{% endblock %}",
    ],
)
def test_endless_template_stops_after_one_time_limit(clock, template):
    messages = [create_message(role, "Hi") for role in ("system", "user")]
    with pytest.raises(RequestError, match="limit of 10 seconds of CPU time"):
        load_with_template("gpt2", template + CONTENTS).encode_chat(messages)
    assert clock.seconds < 2 * template_limits.MAX_SECONDS


def test_quadratic_template_rejects_only_the_long_chat(clock):
    tokenizer = load_with_named_template("smollm2", "gemma4")
    turn = [create_message("user", "Hi"), create_message("assistant", "Hello")]
    with pytest.raises(RequestError, match="too many messages"):
        tokenizer.encode_chat(turn * 500)
    assert "Hello" in tokenizer.decode(tokenizer.encode_chat(turn * 10))


def test_time_spent_waiting_for_a_core_is_not_charged(clock):
    clock.thread_time = lambda: 0
    render, _ = compile_template("{% for i in range(20000) %}a{% endfor %}")
    assert render({}) == "a" * 20000 and clock.seconds > template_limits.MAX_SECONDS


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10**12 }}",
        "{{ 10**12 * [1] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% set ns = namespace(n=3) %}{% for i in range(60) %}{% set ns.n = ns.n * ns.n %}{% endfor %}",
        "{% set ns = namespace(s='a') %}{% for i in range(26) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
        "{% macro f(s, n) %}{% if n %}{{ f(s + s, n - 1) }}{% endif %}{% endmacro %}{{ f('a', 26) }}",
        "{% macro f(s, n) %}{% if n %}{{ f(s=s + s, n=n - 1) }}{% endif %}{% endmacro %}{{ f('a', 26) }}",
        "{% set s = 'a' * 10**6 %}{% for i in range(99) %}{{ s ~ i }}{% endfor %}",
        "{% set s = 'a' * 10**6 %}{% set t %}{% for i in range(99) %}{{ s }}{% endfor %}{% endset %}",
    ],
)
def test_growing_value_is_rejected(template):
    with pytest.raises(RequestError, match=r"of over (20,000,000 characters|10,000 bits)"):
        load_with_template("gpt2", template + CONTENTS).encode_chat("Hi")


def test_indentation_of_nested_json_is_limited():
    render, _ = compile_template("{{ value | tojson(indent=4) | length }}")
    value = [[0]] * 3000
    assert render({"value": value}) == str(len(json.dumps(value, indent=4)))
    for _ in range(190):
        value = [value]
    with pytest.raises(RequestError, match="of over 20,000,000 characters"):
        render({"value": [value] * 4})


def test_tokenizer_retains_no_template_variable():
    tokenizer, length = load_with_template("gpt2", "{{ note | length }}" + CONTENTS), 100_000
    tokenizer.encode_chat("Hi", note="")
    tracemalloc.start()
    try:
        for character in "abcdefgh":
            tokenizer.encode_chat("Hi", note=character * length)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < length
    finally:
        tracemalloc.stop()
