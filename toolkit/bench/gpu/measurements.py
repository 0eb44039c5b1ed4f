"""Measures each kind of scenario through `Engine`."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from queue import SimpleQueue
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch

from toolkit.bench import workloads
from toolkit.bench.gpu import scenarios
from toolkit.bench.gpu.fp8_divergence import compute_divergence
from toolkit.bench.gpu.scenarios import EngineSpec, Scenario
from toolkit.bench.gpu.scripted_answers import build_answer, encode_answer, script_logits
from toolkit.bench.gpu.step_timing import StepTiming, time_steps, trace_kernels
from toolkit.bench.kernels import Roofline
from toolkit.bench.models import ModelSize
from toolkit.engine.engine import Engine
from toolkit.engine.request import Request
from toolkit.errors import EngineError, RequestError, TokenglassError
from toolkit.models import get_kv_cache_groups
from toolkit.models.weight_shapes import count_active_parameters, estimate_step_weight_bytes
from toolkit.output.records import Chunk
from toolkit_kernels.interface import BLOCK_SIZE

Metrics = dict[str, Any]


@dataclass
class Measurements:
    start_engine: Callable[[EngineSpec], Engine]
    roofline: Roofline
    decode_step_count: int  # timed steps of a decode scenario
    min_request_count: int  # of an `extract` scenario, which also runs two requests for each client
    max_answer_tokens: int
    _rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    _task_numbers: Iterator[int] = field(default_factory=count)
    _running: tuple[EngineSpec, Engine] | None = None
    _results: list[tuple[Scenario, Metrics]] = field(default_factory=list)

    @property
    def engine(self) -> Engine:
        assert self._running is not None
        return self._running[1]

    def use_engine(self, spec: EngineSpec) -> None:
        """An engine takes most of the GPU's memory, so the previous one is closed first."""
        if self._running is not None and self._running[0] != spec:
            self.engine.close()
            self._running = None
            gc.collect()
        self._running = self._running or (spec, self.start_engine(spec))

    def measure(self, scenario: Scenario) -> Metrics:
        if scenario.kind == "divergence":
            return self.measure_divergence(scenario)
        baseline = (
            self._get_default_metrics(scenario) if scenario.metric == scenarios.SLOWDOWN_PERCENT else None
        )
        self.use_engine(scenario.engine)
        methods: dict[str, Callable[[Scenario], Metrics]] = {
            "startup": self.measure_startup,
            "decode": self.measure_decode,
            "prefill": self.measure_prefill,
            "extract": self.measure_extract,
            "sampling": self.measure_sampling,
            "invariance": self.measure_invariance,
        }
        metrics = methods[scenario.kind](scenario)
        if baseline is not None:
            metrics[scenarios.SLOWDOWN_PERCENT] = 100 * (baseline["tokens/s"] / metrics["tokens/s"] - 1)
        self._results.append((scenario, metrics))
        return metrics

    def measure_divergence(self, scenario: Scenario) -> Metrics:
        """Between the default engine's next-token distributions and the scenario's, along one prompt."""
        self.use_engine(EngineSpec(scenario.model))
        [prompt] = self._make_random_prompts(scenario)
        default_logits = torch.from_numpy(self.engine.logits(prompt))
        self.use_engine(scenario.engine)
        divergence, agreement = compute_divergence(
            default_logits, torch.from_numpy(self.engine.logits(prompt))
        )
        return {scenarios.KL_DIVERGENCE: divergence, "% same top token": 100 * agreement}

    def measure_startup(self, scenario: Scenario) -> Metrics:
        """From the start of the process to its first token. The weights are random, not read from disk."""
        self.engine.generate(self._make_random_prompts(scenario)[0], max_tokens=1)
        return {scenarios.STARTUP_SECONDS: time.time() - psutil.Process().create_time()}

    def measure_decode(self, scenario: Scenario) -> Metrics:
        prompts = self._make_random_prompts(scenario)
        timing, context_length = self._time_decode(prompts, scenario.options)
        # The prompts are in the prefix cache now, so the traced run skips most of the prefill.
        run, steps = self._plan_decode(prompts, scenario.options, uncached_length=min(len(prompts[0]), 32))
        traced, kernel_seconds = trace_kernels(self.engine, run, steps)

        config, kernels = self.engine.config, self.engine.kernels
        kv_bytes = sum(
            group.get_block_bytes(kernels.kv_cache_dtype)
            // BLOCK_SIZE
            * min(context_length, group.spec.sliding_window or context_length)
            for group in get_kv_cache_groups(config)
        )
        min_seconds = self.roofline.get_min_seconds(
            estimate_step_weight_bytes(config, kernels, len(prompts)) + len(prompts) * kv_bytes,
            2 * len(prompts) * (count_active_parameters(config) + config.vocab_size * config.hidden_size),
        )
        return {
            scenarios.ROOFLINE_PERCENT: 100 * min_seconds / timing.seconds_per_step,
            "tokens/s": len(prompts) / timing.seconds_per_step,
            **_compute_time_breakdown(timing, kernel_seconds, traced.step_count * timing.seconds_per_step),
        }

    def measure_sampling(self, scenario: Scenario) -> Metrics:
        greedy, _ = self._time_decode(self._make_random_prompts(scenario), {})
        metrics = self.measure_decode(scenario)
        overhead = metrics[scenarios.STEP_MILLISECONDS] / (1000 * greedy.seconds_per_step) - 1
        return {scenarios.OVERHEAD_PERCENT: 100 * overhead, **metrics}

    def measure_prefill(self, scenario: Scenario) -> Metrics:
        def prepare_run() -> Callable[[], object]:
            prompts = self._make_random_prompts(scenario)
            return partial(self.engine.run, [self.engine.prepare(ids, max_tokens=1) for ids in prompts])

        _, kernel_seconds = trace_kernels(self.engine, prepare_run())
        timing = time_steps(self.engine, prepare_run())
        config, length = self.engine.config, scenario.prompt_length
        # Two products of 2 * head_dim operations for each head and each causal pair of tokens.
        attention_flops = (
            config.layers * config.heads.num_heads * config.heads.head_dim * 2 * length * (length + 1)
        )
        flops = scenario.batch_size * (
            length * ModelSize.from_engine(self.engine).layer_flops + attention_flops
        )
        return {
            scenarios.MATMUL_PERCENT: 100 * flops / timing.seconds / self.roofline.flops,
            "tokens/s": scenario.batch_size * length / timing.seconds,
            **_compute_time_breakdown(timing, kernel_seconds, timing.seconds),
        }

    def measure_extract(self, scenario: Scenario) -> Metrics:
        """Compared with unconstrained outputs of the same mean length, on prompts of the same kind."""
        request_count = max(self.min_request_count, 2 * scenario.batch_size)

        def prepare_run(**options: Any) -> tuple[Callable[[], None], dict[Request, list[int]]]:
            scripts = {}
            for number in islice(self._task_numbers, request_count):
                task = workloads.extract(number)
                prompt_ids = self.engine.tokenizer.encode_chat(task.messages)[-scenario.prompt_length :]
                request = self.engine.prepare(prompt_ids, temperature=0, **options)
                answer = build_answer(task.user)
                scripts[request] = (
                    encode_answer(self.engine, request, answer) if request.output_grammar else []
                )
            return partial(self._run_closed_loop, list(scripts), scenario.batch_size), scripts

        constrained = {"json_schema": workloads.PERSON, "max_tokens": self.max_answer_tokens}
        run, scripts = prepare_run(**constrained)
        with script_logits(self.engine, scripts):
            _, kernel_seconds = trace_kernels(self.engine, run)
        run, scripts = prepare_run(**constrained)
        before = self.engine.stats()
        with script_logits(self.engine, scripts):
            timing = time_steps(self.engine, run)
        after = self.engine.stats()
        token_count = after.generated_tokens - before.generated_tokens

        free_length = round(token_count / request_count)
        with self._disable_drafts():
            free_text = time_steps(self.engine, prepare_run(max_tokens=free_length, ignore_eos=True)[0])
        free_rate = request_count * free_length / free_text.seconds
        return {
            scenarios.FREE_TEXT_RATIO: token_count / timing.seconds / free_rate,
            "tokens/s": token_count / timing.seconds,
            "requests/s": request_count / timing.seconds,
            "% forced tokens": 100 * (after.forced_tokens - before.forced_tokens) / token_count,
            **_compute_time_breakdown(timing, kernel_seconds, timing.seconds),
        }

    def measure_invariance(self, scenario: Scenario) -> Metrics:
        """One prompt's last logits: alone, after a prefix cache hit, and in a batch of other prompts."""
        prompt, *other_prompts = self._make_random_prompts(scenario)
        compute_last_logits = partial(self.engine.logits, prompt, len(prompt) - 1)
        alone, cached = compute_last_logits(), compute_last_logits()
        other_requests = [self.engine.prepare(ids, ignore_eos=True) for ids in other_prompts]
        handles = [self.engine.submit(request, lambda _: None) for request in other_requests]
        try:
            batched = self.engine.logits(prompt)[-1:]  # logits for every position bypass the prefix cache
        finally:
            for handle in handles:
                handle.cancel()
        return {scenarios.LOGIT_DIFFERENCE: float(np.abs(np.stack([cached, batched]) - alone).max())}

    def _get_default_metrics(self, scenario: Scenario) -> Metrics:
        """The same workload on the default engine. An earlier result saves two starts."""
        default = replace(scenario, engine_kwargs={}, metric="")
        for measured, metrics in self._results:
            if replace(measured, name=default.name, metric="", target=default.target) == default:
                return metrics
        return self.measure(default)

    def _make_random_prompts(self, scenario: Scenario) -> list[list[int]]:
        shape = scenario.batch_size, scenario.prompt_length
        return self._rng.integers(len(self.engine.tokenizer), size=shape).tolist()

    def _disable_drafts(self) -> Any:
        """Random weights repeat themselves, so n-gram speculation would be accepted unrealistically often."""
        return patch.object(self.engine.core.proposer, "weight_read_cost_tokens", 0)

    def _time_decode(self, prompts: list[list[int]], options: dict[str, Any]) -> tuple[StepTiming, int]:
        """The timing of the steps in which every sequence decodes, and the mean context length in them."""
        run, steps = self._plan_decode(prompts, options, uncached_length=len(prompts[0]))
        preemptions = self.engine.stats().preemptions
        timing = time_steps(self.engine, run, steps)
        stats = self.engine.stats()
        if stats.preemptions > preemptions:
            raise RequestError(
                f"The KV cache of {stats.blocks:,} blocks cannot hold {len(prompts)} sequences."
            )
        # Sequences start to decode at an even rate during the prefill steps.
        return timing, len(prompts[0]) + steps.start // 2 + timing.step_count // 2

    def _plan_decode(
        self, prompts: list[list[int]], options: dict[str, Any], uncached_length: int
    ) -> tuple[Callable[[], None], slice]:
        """A run, and its steps after the last prompt's prefill and before the first sequence's end."""
        prefill_budget = self.engine.core.scheduler.limits.max_num_batched_tokens - len(prompts)
        first_step = 1 + -(-len(prompts) * uncached_length // prefill_budget)
        max_tokens = first_step + self.decode_step_count
        options = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | options
        requests = [self.engine.prepare(ids, **options) for ids in prompts]

        def run() -> None:
            with self._disable_drafts():
                self.engine.run(requests)

        return run, slice(first_step, max_tokens)

    def _run_closed_loop(self, requests: Sequence[Request], concurrency: int) -> None:
        """Each of `concurrency` clients submits a request as soon as its previous one has finished."""
        results: SimpleQueue[Chunk | TokenglassError] = SimpleQueue()
        for request in requests[:concurrency]:
            self.engine.submit(request, results.put)
        for next_index in range(concurrency, concurrency + len(requests)):
            result = results.get()
            if isinstance(result, TokenglassError):
                raise result
            if result.error:
                raise EngineError(result.error)
            if next_index < len(requests):
                self.engine.submit(requests[next_index], results.put)


def _compute_time_breakdown(
    timing: StepTiming, kernel_seconds: dict[str, float], wall_seconds: float
) -> Metrics:
    """`wall_seconds` is the traced steps' time without tracing. Host time is the GPU's idle time."""
    if not kernel_seconds:  # CUPTI is unavailable on some hosts; the timing still holds
        return {scenarios.STEP_MILLISECONDS: 1000 * timing.seconds_per_step}
    busy_percent = min(100, 100 * sum(kernel_seconds.values()) / wall_seconds)
    return {
        scenarios.STEP_MILLISECONDS: 1000 * timing.seconds_per_step,
        scenarios.BUSY_PERCENT: busy_percent,
        "% host": 100 - busy_percent,
        "% by kernel": {name: 100 * seconds / wall_seconds for name, seconds in kernel_seconds.items()},
    }
