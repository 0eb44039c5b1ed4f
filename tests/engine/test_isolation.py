"""Invalid input raises an error that names the cause, and a failed request does not affect other requests."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from queue import SimpleQueue
from unittest.mock import Mock

import pytest
import torch

import toolkit as tk
from tests.engine.conftest import wait_until_idle
from tests.engine.scripted import create_tiny_checkpoint, tiny_tokenizer
from tests.support import ROOT, SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.engine import hardware, input_processor
from toolkit.errors import EngineError, LoadError, RequestError

LONG_OUTPUT_OPTIONS = {"max_tokens": 1900, "ignore_eos": True}


def assert_engine_healthy(engine):
    wait_until_idle(engine)
    assert len(engine.generate("a", max_tokens=3, ignore_eos=True).tokens) == 3


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([1.5], {}, "list of token ids"),
        (None, {}, "list of token ids"),
        (b"hello", {}, "list of token ids"),
        ({5, 3}, {}, "list of token ids"),
        ([49152], {}, "id 49152"),
        ([-1], {}, "id -1"),
        ([7] * 2048, {}, "too long: its length \\(2,048\\)"),
        ("word " * 10**6, {}, "too long: 5,000,000 characters"),
        ("a", {"max_tokens": 2048}, "context of 2,048"),
        ("a", {"temprature": 1}, "no option named 'temprature'. Did you mean 'temperature'"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"n": 129}, "for n:"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"logit_bias": {10**6: 1}}, "logit_bias has the id"),
        ("a", {"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ("a", {"json_schema": {"type": "strnig"}}, "strnig"),
        ("a", {"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ("a", {"regex": "a", "choices": ["a"]}, "regex"),
        ("a", {"tools": []}, "needs a chat"),
        ("a", {"thinking_budget": 1, "reasoning_parser": "none"}, "thinking_budget"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_request_raises_request_error_that_names_the_cause(fresh_engine, prompt, options, message):
    with pytest.raises(RequestError, match=message) as exception_info:
        fresh_engine.generate(prompt, **options)
    assert "\n" not in str(exception_info.value)
    assert_engine_healthy(fresh_engine)


@pytest.mark.parametrize(
    ("engine_kwargs", "message"),
    [
        ({"backend": "cuda"}, "no backend 'cuda'"),
        ({"dtype": "int4"}, "no dtype 'int4'"),
        ({"backend": "torch", "quantization": "int8"}, "only 'int8', on the CPU"),
        ({"max_model_len": 9000}, "8,192 positions"),
        ({"max_model_len": 512, "kv_cache_tokens": 64}, "less than max_model_len"),
        ({"max_model_length": 64}, "Did you mean 'max_model_len'"),
        ({"max_running": 0}, "max_running"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"kv_cache_tokens": 10**10}, "Out of memory"),
        ({"tokenizer": "openai-community/gpt2"}, "50,257 ids"),
    ],
)
def test_invalid_engine_config_raises_load_error_that_names_the_cause(engine_kwargs, message):
    with pytest.raises(LoadError, match=message):
        tk.Engine(SMOLLM2, **engine_kwargs)


def test_kv_cache_and_max_model_len_are_limited_by_free_memory(monkeypatch):
    monkeypatch.setattr(hardware, "get_free_memory", lambda *_: 2**28)
    with pytest.raises(LoadError, match=r"Out of memory: the weights need 0\.2\d GiB.* 0\.25 GiB is free"):
        tk.Engine(SMOLLM2, backend="cpu")
    monkeypatch.setattr(hardware, "get_free_memory", lambda *_: 2**29)
    with tk.Engine(SMOLLM2, backend="cpu") as engine:
        assert 1000 < engine.max_model_len == engine.stats().blocks * 32 < 8192


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_out_of_memory_during_loading_raises_load_error(monkeypatch, error):
    monkeypatch.setattr("toolkit.engine.model_runner.load_model", Mock(side_effect=error))
    with pytest.raises(LoadError, match="Out of memory while loading"):
        tk.Engine(SMOLLM2, kv_cache_tokens=64)


def test_batch_reports_the_invalid_index_before_running_any_request(fresh_engine):
    with pytest.raises(RequestError, match="Item 1 of the batch: The prompt is empty"):
        fresh_engine.generate_batch(["a", "", "c"])
    assert fresh_engine.stats().steps == 0


def test_large_batch_preserves_request_order(fresh_engine):
    prompts = [[1000 + i] for i in range(300)]
    replies = fresh_engine.generate_batch(prompts, max_tokens=2, n=2)
    assert [[(r.prompt_ids, r.index) for r in pair] for pair in replies] == [
        [(p, 0), (p, 1)] for p in prompts
    ]
    assert fresh_engine.generate_batch([]) == []


def test_closing_a_stream_cancels_its_request(fresh_engine):
    for _ in fresh_engine.stream("a", **LONG_OUTPUT_OPTIONS):
        break
    assert wait_until_idle(fresh_engine).generated_tokens < LONG_OUTPUT_OPTIONS["max_tokens"]
    assert_engine_healthy(fresh_engine)


def test_sigint_cancels_a_batch(fresh_engine):
    def interrupt_once(phase):
        fresh_engine.core.on_phase = lambda phase: None
        os.kill(os.getpid(), signal.SIGINT)

    fresh_engine.core.on_phase = interrupt_once
    previous_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # background jobs ignore SIGINT
    try:
        with pytest.raises(KeyboardInterrupt):
            fresh_engine.generate_batch(["a"] * 200, **LONG_OUTPUT_OPTIONS)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert wait_until_idle(fresh_engine).generated_tokens < 10 * LONG_OUTPUT_OPTIONS["max_tokens"]
    assert_engine_healthy(fresh_engine)


def test_failed_step_fails_its_requests_and_invalidates_their_cached_blocks(fresh_engine):
    prompt, options = list(range(1000, 1100)), {"max_tokens": 4, "temperature": 0, "logprobs": 0}
    with (
        fresh_engine.register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(EngineError, match="ZeroDivisionError"),
    ):
        fresh_engine.generate(prompt, **options)
    assert fresh_engine.generate(prompt, **options).finish_reason == "length"
    assert wait_until_idle(fresh_engine).cached_tokens == 0


def test_grammar_backend_exception_fails_only_its_request(fresh_engine, monkeypatch):
    output_queue = SimpleQueue()
    fresh_engine.submit(fresh_engine.prepare("a", max_tokens=50, ignore_eos=True), output_queue.put)
    failing_request = fresh_engine.prepare("a", regex="[a-z]{50}", n=2)
    monkeypatch.setattr(type(failing_request.output_grammar.matcher()), "accept_token", lambda *_: 1 / 0)
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        fresh_engine.run([failing_request])
    assert len(output_queue.get().tokens) == 50
    assert_engine_healthy(fresh_engine)


def test_non_finite_logits_raise_engine_error(fresh_engine):
    fresh_engine.register_forward_hook(lambda scheduler_output, logits: logits * float("nan"))
    with pytest.raises(EngineError, match="not finite"):
        fresh_engine.generate("a", regex="[a-z]+", top_k=5)


def test_grammar_compilation_does_not_block_other_requests(fresh_engine, monkeypatch):
    compilation_started, other_request_finished = threading.Event(), threading.Event()
    unconstrained_request = fresh_engine.prepare("a", max_tokens=20, ignore_eos=True)
    original_compile = input_processor.compile_output_grammar

    def compile_after_other_request(*args, **kwargs):
        compilation_started.set()
        assert other_request_finished.wait(60)
        return original_compile(*args, **kwargs)

    monkeypatch.setattr(input_processor, "compile_output_grammar", compile_after_other_request)
    with ThreadPoolExecutor() as pool:
        constrained_future = pool.submit(fresh_engine.generate, "a", choices=["b"])
        compilation_started.wait()
        assert len(fresh_engine.run([unconstrained_request])[0].tokens) == 20
        other_request_finished.set()
        assert constrained_future.result().text == "b"


def test_engine_thread_crash_raises_engine_error_for_pending_and_new_requests(fresh_engine):
    fresh_engine.core.scheduler.schedule = lambda *args: 1 / 0
    for _ in range(2):
        with pytest.raises(EngineError, match="crashed with ZeroDivisionError"):
            fresh_engine.generate("a")
    assert isinstance(fresh_engine.failure, ZeroDivisionError)


def test_close_aborts_running_requests(fresh_engine):
    chunks = fresh_engine.stream("a", **LONG_OUTPUT_OPTIONS)
    next(chunks)
    fresh_engine.close()
    with pytest.raises(EngineError, match="closed"):
        list(chunks)


def test_garbage_collection_of_the_last_reference_stops_the_engine_thread():
    tokenizer, threads_before = load_real_tokenizer("smollm2"), set(threading.enumerate())
    engine = tk.Engine(create_tiny_checkpoint(len(tokenizer)), tokenizer=tokenizer, kv_cache_tokens=64)
    (thread,) = [t for t in set(threading.enumerate()) - threads_before if t.name == "tokenglass-engine"]
    engine_copy = engine.with_seams(tk.Seams())
    del engine
    gc.collect()
    assert_engine_healthy(engine_copy)
    del engine_copy
    gc.collect()
    assert not thread.is_alive()


def test_blocking_api_works_inside_a_running_event_loop(fresh_engine):
    async def run_requests():
        text = "".join(chunk.text for chunk in fresh_engine.stream("a", choices=["yes"]))
        assert_engine_healthy(fresh_engine)
        return text

    assert asyncio.run(run_requests()) == "yes"


def test_argument_of_the_wrong_type_is_rejected(fresh_engine):
    for batch in ({"prompt": "hello"}, None, b"hello"):
        with pytest.raises(RequestError, match="must be a list"):
            fresh_engine.generate_batch(batch)
    with pytest.raises(RequestError, match="token ids, not a text"):
        fresh_engine.logits("the the the", start=8)
    with pytest.raises(RequestError, match="prepared request"):
        fresh_engine.run(["hello"])
    with pytest.raises(LoadError, match="hub id or a directory"):
        tk.Engine(None)
    assert_engine_healthy(fresh_engine)


def test_request_from_another_engine_needs_a_compatible_context_and_vocabulary(fresh_engine):
    def create_engine(tokenizer):
        return tk.Engine(create_tiny_checkpoint(len(tokenizer)), tokenizer=tokenizer, kv_cache_tokens=64)

    short_request, long_request = (
        fresh_engine.prepare("a", max_tokens=3, ignore_eos=True),
        fresh_engine.prepare([7] * 100, max_tokens=1),
    )
    with (
        create_engine(fresh_engine.tokenizer) as short_context_engine,
        create_engine(tiny_tokenizer()) as other_vocabulary_engine,
    ):
        with pytest.raises(RequestError, match="longer context"):
            short_context_engine.run([long_request])
        with pytest.raises(RequestError, match="another vocabulary"):
            other_vocabulary_engine.run([short_request])
        assert len(short_context_engine.run([short_request])[0].tokens) == 3


GENERATE_AFTER_MAIN_THREAD_EXITS = """
import threading
import toolkit as tk
from tests.engine.scripted import create_tiny_checkpoint, tiny_tokenizer

checkpoint = create_tiny_checkpoint(600)
engine = tk.Engine(checkpoint, tokenizer=tiny_tokenizer(), backend="torch", kv_cache_tokens=64)

def generate_after_main_thread():
    threading.main_thread().join()
    print(engine.generate("a", choices=["yes"]).text)

threading.Thread(target=generate_after_main_thread).start()
"""


def test_generation_works_after_the_main_thread_exits():
    process = subprocess.run(
        [sys.executable, "-c", GENERATE_AFTER_MAIN_THREAD_EXITS], cwd=ROOT, capture_output=True, text=True
    )
    assert (process.stdout, process.stderr) == ("yes\n", "")


def test_keyboard_interrupt_at_any_point_of_submission_leaks_no_request(fresh_engine):
    """Python handles signals when a function starts or a built-in returns; interrupt at each such point."""
    request = fresh_engine.prepare("a", **LONG_OUTPUT_OPTIONS)

    def read_first_chunk(interrupt_index):
        events = count()

        def raise_interrupt(frame, event, callee):
            if event == "c_call" and isinstance(getattr(callee, "__self__", None), SimpleQueue):
                if callee.__name__ == "get":
                    sys.setprofile(None)
            elif event in ("call", "c_return") and next(events) == interrupt_index:
                raise KeyboardInterrupt

        chunks = fresh_engine.chunks(request)
        gc.disable()  # a finalizer would swallow the interrupt
        sys.setprofile(raise_interrupt)
        try:
            return next(chunks)
        except KeyboardInterrupt:
            return None
        finally:
            sys.setprofile(None)
            gc.enable()

    interrupt_index = next(
        interrupt_index for interrupt_index in count() if read_first_chunk(interrupt_index)
    )
    assert interrupt_index > 10
    assert_engine_healthy(fresh_engine)
    assert fresh_engine.stats().generated_tokens < LONG_OUTPUT_OPTIONS["max_tokens"]
