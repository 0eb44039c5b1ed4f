"""The benchmark target for transformers with xgrammar. It runs in a subprocess, to isolate its memory."""

import os
import signal
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any

import torch

from toolkit.bench.contenders import RequestResult
from toolkit.bench.models import RANDOM_MODEL_PREFIX, get_random_model_config, load_model_tokenizer
from toolkit.bench.workloads import BenchmarkRequest
from toolkit.errors import LoadError


@dataclass(frozen=True)
class TransformersConfig:
    """The settings that make transformers comparable with the engine."""

    model: str
    dtype: str
    device: str
    threads: int
    settings: dict[str, Any]  # the engine's settings, which select the tokenizer


class TransformersTarget:
    def __init__(self, setup: TransformersConfig) -> None:
        self.name = f"transformers {setup.dtype}"
        # The subprocess also receives Ctrl-C, and should exit without a traceback.
        self._executor = ProcessPoolExecutor(
            1, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_DFL)
        )
        try:
            self.pid: int | None = self._executor.submit(_load_generator, setup).result()
        except Exception as error:  # an unsupported model raises many exception types
            self.close()
            raise LoadError(f"transformers cannot load {setup.model}: {_get_first_line(error)}") from None

    def run_requests(
        self, requests: Sequence[BenchmarkRequest], concurrency: int, stream: bool
    ) -> list[RequestResult]:
        results = []
        for start in range(0, len(requests), concurrency):
            batch = requests[start : start + concurrency]
            try:
                results += self._executor.submit(_run_batch, batch).result()
            except Exception as error:  # such as out of memory; the remaining batches still run
                results += [RequestResult(error=_get_first_line(error)) for _ in batch]
        return results

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


# Everything below runs in the subprocess.
_generator: "_Generator"


def _load_generator(setup: TransformersConfig) -> int:
    global _generator
    _generator = _Generator(setup)
    return os.getpid()


def _run_batch(requests: Sequence[BenchmarkRequest]) -> list[RequestResult]:
    return _generator.run_batch(requests)


class TimestampStreamer:
    """A transformers streamer that records when each step ends. The first `put` is for the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class _Generator:
    def __init__(self, setup: TransformersConfig) -> None:
        import transformers
        import xgrammar

        model, dtype = setup.model, setup.dtype
        torch.set_num_threads(setup.threads)
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        auto_model = transformers.AutoModelForCausalLM
        if model.startswith(RANDOM_MODEL_PREFIX):
            hf_model = auto_model.from_config(
                transformers.AutoConfig.for_model(**get_random_model_config(model)),
                dtype=getattr(torch, dtype),
            )
        else:
            hf_model = auto_model.from_pretrained(
                model, dtype=dtype, use_safetensors=True, trust_remote_code=False
            )
        self.model = hf_model.eval().to(setup.device)
        self.tokenizer = load_model_tokenizer(model, setup.settings)
        self.eos_id = self.tokenizer.eos_ids[0]
        table = self.tokenizer.table.pad_to_width(hf_model.config.vocab_size)
        self.compiler = xgrammar.GrammarCompiler(
            xgrammar.TokenizerInfo(list(table.rows), stop_token_ids=[self.eos_id])
        )

    def run_batch(self, requests: Sequence[BenchmarkRequest]) -> list[RequestResult]:
        """A schema that xgrammar rejects fails only its own request; the others run as one batch."""
        start_time = time.perf_counter()
        grammars, results = {}, {}
        for index, request in enumerate(requests):
            try:
                grammars[index] = self._compile_grammar(request)
            except RuntimeError as error:
                results[index] = RequestResult(error=_get_first_line(error))
        if grammars:
            batch_results = self._generate(
                [requests[index] for index in grammars], list(grammars.values()), start_time
            )
            results.update(zip(grammars, batch_results, strict=True))
        return [results[index] for index in range(len(requests))]

    def _generate(
        self, requests: Sequence[BenchmarkRequest], grammars: list[Any], start_time: float
    ) -> list[RequestResult]:
        """Run one left-padded batch until its longest sequence finishes."""
        from xgrammar.contrib.hf import LogitsProcessor

        first_request, streamer = requests[0], TimestampStreamer()
        prompts = [
            self.tokenizer.encode_chat(request.messages, **request.template_kwargs) for request in requests
        ]
        padded_length = max(map(len, prompts))
        input_ids = torch.tensor(
            [[-1] * (padded_length - len(prompt)) + prompt for prompt in prompts], device=self.model.device
        )
        sampling_params: dict[str, Any] = {
            name: first_request.sampling_params[name]
            for name in ("temperature", "top_p")
            if name in first_request.sampling_params
        }
        output = self.model.generate(
            input_ids.clamp(min=0),
            attention_mask=input_ids >= 0,
            max_new_tokens=first_request.max_tokens,
            min_new_tokens=first_request.max_tokens if first_request.is_unconstrained else None,
            eos_token_id=self.eos_id,
            pad_token_id=self.eos_id,
            logits_processor=[] if first_request.is_unconstrained else [LogitsProcessor(grammars)],
            streamer=streamer,
            # On a GPU a static cache makes transformers compile the step.
            cache_implementation="static" if self.model.device.type == "cuda" else None,
            **(
                {"do_sample": True, "top_k": 0, **sampling_params}
                if sampling_params["temperature"]
                else {"do_sample": False}
            ),
        )
        results = []
        for prompt, output_ids in zip(prompts, output[:, padded_length:].tolist(), strict=True):
            is_truncated = self.eos_id not in output_ids
            token_count = len(output_ids) if is_truncated else output_ids.index(self.eos_id) + 1
            text = self.tokenizer.decode(
                [token_id for token_id in output_ids[:token_count] if token_id < len(self.tokenizer)]
            )
            results.append(
                RequestResult(
                    text,
                    len(prompt),
                    token_count,
                    is_truncated,
                    None,
                    start_time,
                    streamer.times[1 : token_count + 1],
                )
            )
        return results

    def _compile_grammar(self, request: BenchmarkRequest) -> Any:
        if request.is_unconstrained:
            return None
        return self.compiler.compile_json_schema(
            request.schema or request.tool_schema or {}, any_whitespace=False
        )
