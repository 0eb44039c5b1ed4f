"""The tuner's choice, cache and time limit. Launches advance a fake clock, so no test depends on speed."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.gpu.shared import INTERPRETED
from toolkit.bench.kernel_cases import make_fp8_weight, randn
from toolkit_kernels.gpu import TritonKernels, tuner
from toolkit_kernels.gpu.matmul import MatmulLauncher
from toolkit_kernels.gpu.matmul_configs import CUBLAS, MatmulConfig
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.interface import ResidualStream, Weight

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="a graph's replay does not advance the fake clock")

NARROW, WIDE = MatmulConfig(16, 32, 256, 4, 4), MatmulConfig(16, 64, 128, 4, 4)
INVARIANT_DEFAULT = MatmulConfig(64, 64, 64, 4, 5)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """`seconds` has each config's time, 5 by default. `faults` has functions that modify its output."""
    state = SimpleNamespace(clock=0, seconds={}, faults={}, cache_directory=tmp_path)
    launch, multiply = MatmulLauncher.launch, TritonKernels._multiply

    def launch_with_faults(self, x, weight, out, config, *args, **kwargs):
        result = launch(self, x, weight, out, config, *args, **kwargs)
        if not self.compile_only:
            state.clock += state.seconds.get(config, 5)
            state.faults.get(config, lambda out: None)(out)
        return result

    def time_cublas(self, x, weight, config, *args):
        state.clock += state.seconds.get(CUBLAS, 5) if config is CUBLAS else 0
        return multiply(self, x, weight, config, *args)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(MatmulLauncher, "launch", launch_with_faults)
    monkeypatch.setattr(TritonKernels, "_multiply", time_cublas)
    monkeypatch.setattr(
        tuner, "time", SimpleNamespace(perf_counter=lambda: state.clock, monotonic=lambda: state.clock)
    )
    monkeypatch.setattr(tuner, "NUM_TRIALS", 1)
    monkeypatch.setattr(tuner, "NUM_REPLAYS", 1)
    return state


def tune(operation="linear", weight=None, max_num_tokens=4, gpu_name="A", **settings):
    """The config of each tuned token bucket."""
    kernels = TritonKernels(torch.float16, settings=KernelSettings(**settings))
    kernels.runtime.name = gpu_name
    packed_weight = kernels.pack_weight(weight or Weight(randn(kernels, 32, 32) / 6))
    problem = kernels.matmul_selector.get_problem(operation, packed_weight, kernels.settings)
    with kernels.runtime.activate():
        tuner.MatmulTuner(kernels, {problem: [packed_weight]}, max_num_tokens).tune()
    return {bucket: config for (_, bucket), config in kernels.matmul_selector.tuned_configs.items()}


@pytest.mark.parametrize(
    ("operation", "fastest"),
    [
        ("linear", NARROW),
        ("rms_norm_linear", CUBLAS),
        ("rms_norm_linear_silu_and_mul", WIDE),
        ("linear_add_residual", CUBLAS),
    ],
)
def test_fastest_candidate_is_selected_and_cached(gpu, operation, fastest):
    gpu.seconds[fastest] = 1
    assert tune(operation) == {4: fastest}
    gpu.clock = 0
    assert (tune(operation), gpu.clock) == ({4: fastest}, 0)


def test_tuned_config_is_launched(gpu):
    kernels = TritonKernels(torch.float16)
    weight, stream = kernels.pack_weight(Weight(torch.eye(8))), ResidualStream(randn(kernels, 3, 8))
    problem = kernels.matmul_selector.get_problem("linear_add_residual", weight, kernels.settings)
    kernels.matmul_selector.tuned_configs[problem, 4], gpu.seconds[WIDE] = WIDE, 77
    kernels.linear_add_residual(randn(kernels, 3, 8), weight, stream)
    assert gpu.clock == 77


def test_another_gpu_is_tuned_again_with_a_progress_bar(gpu, capsys):
    tune()
    gpu.seconds[WIDE] = 1
    assert tune(gpu_name="B", progress=True) == {4: WIDE}
    assert "Tuning matmuls for B" in capsys.readouterr().err


def raise_runtime_error(out):
    raise RuntimeError("not supported")


@pytest.mark.parametrize("fault", [lambda out: out[0].neg_(), raise_runtime_error], ids=["wrong", "raises"])
def test_failing_candidate_is_never_selected(gpu, fault):
    gpu.seconds |= {WIDE: 1, NARROW: 2}
    gpu.faults[WIDE] = fault
    assert tune() == {4: NARROW}


def test_batch_invariance_excludes_a_candidate_that_differs_in_one_bit(gpu):
    gpu.seconds |= {CUBLAS: 0, WIDE: 1, NARROW: 2}
    gpu.faults[WIDE] = lambda out: out.view(torch.int16)[0, 0].bitwise_xor_(1)
    assert tune(batch_invariant=True, weight=Weight(torch.eye(32))) == {4: NARROW}
    gpu.faults[NARROW] = gpu.faults[WIDE]
    assert tune(batch_invariant=True, weight=Weight(torch.eye(16))) == {4: INVARIANT_DEFAULT}


def test_fp8_candidates_are_compared_with_quantized_inputs(gpu):
    fastest = MatmulConfig(16, 128, 128, 8, 4)
    gpu.seconds[fastest] = 1
    assert tune("rms_norm_linear", make_fp8_weight(16, 256)) == {4: fastest}


def test_time_limit_leaves_the_remaining_buckets_to_the_next_start(gpu):
    assert list(tune(max_num_tokens=32)) == [4, 32]  # each takes 30 s
    assert gpu.clock <= tuner.TIME_LIMIT_SECONDS
    assert sorted(tune(max_num_tokens=32)) == [4, 16, 32]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: "{",
        lambda content: "[]",
        lambda content: json.dumps(content | {"version": 0}),
        lambda content: json.dumps(
            content | {"configs": dict.fromkeys(content["configs"], (3, 3, 3, 3, 3, 3))}
        ),
    ],
    ids=["truncated", "list", "other version", "unknown config"],
)
def test_invalid_cache_file_is_replaced(gpu, corrupt):
    tune()
    [path] = gpu.cache_directory.glob("*.json")
    path.write_text(corrupt(json.loads(path.read_text())))
    gpu.seconds[WIDE] = 1
    assert tune() == {4: WIDE}
    assert list(json.loads(path.read_text())["configs"].values()) == [list(WIDE)]


def test_unwritable_cache_directory_gives_a_warning(gpu, monkeypatch):
    (gpu.cache_directory / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(gpu.cache_directory / "file"))
    with pytest.warns(UserWarning, match="the next start tunes again"):
        assert list(tune()) == [4]
