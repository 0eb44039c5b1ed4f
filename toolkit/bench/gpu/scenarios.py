"""The rows of the GPU report: what each one runs, and its target on an H100."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

H100_BYTES_PER_SECOND = 3.0e12
BF16_MODEL, FP8_MODEL, SMALL_MODEL = "Qwen3-8B", "Qwen3-8B-FP8", "Qwen3-0.6B"
FAMILY_MODELS = ("Qwen3-30B-A3B-FP8", "Qwen3.5-27B", "Gemma-4-26B-A4B", "gpt-oss-20b", "Mixtral-8x7B")

STARTUP_SECONDS = "s"
STEP_MILLISECONDS = "ms/step"
ROOFLINE_PERCENT = "% of roofline"
MATMUL_PERCENT = "% of bf16 matmul rate"
FREE_TEXT_RATIO = "x free text"
BUSY_PERCENT = "% GPU busy"
OVERHEAD_PERCENT = "% over greedy"
LOGIT_DIFFERENCE = "max logit difference"
SLOWDOWN_PERCENT = "% over default"
KL_DIVERGENCE = "mean KL, nats"
UPPER_BOUNDED_METRICS = (
    STARTUP_SECONDS,
    STEP_MILLISECONDS,
    OVERHEAD_PERCENT,
    LOGIT_DIFFERENCE,
    SLOWDOWN_PERCENT,
    KL_DIVERGENCE,
)


@dataclass(frozen=True)
class EngineSpec:
    model: str
    num_layers: int | None = None  # None is the whole model
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Scenario:
    name: str
    model: str
    kind: Literal["startup", "decode", "prefill", "extract", "sampling", "invariance", "divergence"]
    metric: str
    target: float
    batch_size: int = 1
    prompt_length: int = 128  # for `extract`, a limit above the length of its prompts
    options: dict[str, Any] = field(default_factory=dict)
    engine_kwargs: dict[str, Any] = field(default_factory=dict)
    num_layers: int | None = None
    process: str | None = None  # scenarios share a process if they agree in this, or else in their model

    @property
    def engine(self) -> EngineSpec:
        return EngineSpec(self.model, self.num_layers, self.engine_kwargs)

    @property
    def key(self) -> str:
        return f"{self.model} {self.name}"

    def scale_target(self, gpu_name: str, bytes_per_second: float) -> float:
        """On another GPU, a step time must reach the same fraction of that GPU's own bandwidth."""
        if self.metric == STEP_MILLISECONDS and "H100" not in gpu_name:
            return self.target * H100_BYTES_PER_SECOND / bytes_per_second
        return self.target

    def shrink(self) -> "Scenario":
        """The same scenario at a size that Triton's interpreter runs in seconds."""
        return replace(self, batch_size=min(self.batch_size, 2), prompt_length=min(self.prompt_length, 6))


# Random weights give logits of unit variance. This temperature makes them as peaked as a trained model's.
_TOP_P = {"temperature": 0.2, "top_p": 0.9, "logprobs": 5, "seed": 0}

_INVARIANT, _FP8_CACHE = {"batch_invariant": True}, {"kv_cache_dtype": "fp8"}
_WEIGHT_ONLY = {"fp8_activations": False}
_INVARIANCE_WORKLOADS: list[tuple[str, Literal["decode", "prefill"], int, int]] = [
    ("decode at 1", "decode", 1, 128),
    ("decode at 64", "decode", 64, 1024),
    ("prefill", "prefill", 8, 2048),
]
_QUICK_START = {"max_step_tokens": 64, "max_model_len": 1024, "kv_cache_tokens": 4096, "max_running": 4}

# A `startup` scenario must be the first of its process. Each change of engine costs a start.
SCENARIOS = (
    Scenario(
        "start-up with tuning", BF16_MODEL, "startup", STARTUP_SECONDS, 75, num_layers=8, process="tuning"
    ),
    Scenario("start-up", BF16_MODEL, "startup", STARTUP_SECONDS, 15),
    Scenario("decode, batch 1", BF16_MODEL, "decode", STEP_MILLISECONDS, 6.0),
    Scenario("decode, batch 1, 16k context", BF16_MODEL, "decode", ROOFLINE_PERCENT, 80, 1, 16384),
    *(
        Scenario(f"decode, batch {size}, 1k context", BF16_MODEL, "decode", ROOFLINE_PERCENT, 80, size, 1024)
        for size in (8, 64, 256)
    ),
    Scenario("prefill, 8 x 2,048", BF16_MODEL, "prefill", MATMUL_PERCENT, 75, 8, 2048),
    Scenario("prefill, 1 x 16,384", BF16_MODEL, "prefill", MATMUL_PERCENT, 75, 1, 16384),
    Scenario("extract, concurrency 1", BF16_MODEL, "extract", FREE_TEXT_RATIO, 2, 1, 1024),
    Scenario("extract, concurrency 16", BF16_MODEL, "extract", FREE_TEXT_RATIO, 2, 16, 1024),
    Scenario("extract, concurrency 256", BF16_MODEL, "extract", BUSY_PERCENT, 90, 256, 1024),
    Scenario("top-p, 5 logprobs, batch 64", BF16_MODEL, "sampling", OVERHEAD_PERCENT, 5, 64, 1024, _TOP_P),
    Scenario("batch invariance", BF16_MODEL, "invariance", LOGIT_DIFFERENCE, 0, 8, 200, {}, _INVARIANT),
    *(
        Scenario(
            f"batch invariance, {name}", BF16_MODEL, kind, SLOWDOWN_PERCENT, 10, size, length, {}, _INVARIANT
        )
        for name, kind, size, length in _INVARIANCE_WORKLOADS
    ),
    Scenario(
        "FP8 KV cache, decode, batch 256",
        BF16_MODEL,
        "decode",
        ROOFLINE_PERCENT,
        80,
        256,
        1024,
        {},
        _FP8_CACHE,
    ),
    Scenario("decode, batch 1", FP8_MODEL, "decode", STEP_MILLISECONDS, 3.3),
    Scenario("prefill, 8 x 2,048", FP8_MODEL, "prefill", MATMUL_PERCENT, 1.4 * 75, 8, 2048),
    Scenario("prefill, 1 x 16,384", FP8_MODEL, "prefill", MATMUL_PERCENT, 1.4 * 75, 1, 16384),
    Scenario("KL, FP8 activations", FP8_MODEL, "divergence", KL_DIVERGENCE, 0.02, 1, 256, {}, _WEIGHT_ONLY),
    Scenario("decode, batch 1", SMALL_MODEL, "decode", STEP_MILLISECONDS, 1.0),
    Scenario("KL, FP8 KV cache", SMALL_MODEL, "divergence", KL_DIVERGENCE, 0.02, 1, 256, {}, _FP8_CACHE),
    *(
        Scenario(
            "12 layers, decode, batch 1",
            model,
            "decode",
            ROOFLINE_PERCENT,
            70,
            engine_kwargs=_QUICK_START,
            num_layers=12,
            process="families",
        )
        for model in FAMILY_MODELS
    ),
)
