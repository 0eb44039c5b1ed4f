"""Recurrent state under any order of steps, drafts, pauses, preemptions, forks and cache hits."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant

from tests.engine import test_mixtures
from tests.engine.test_scheduler import NUM_BLOCKS, SchedulerMachine, create_sequence, get_scheduled_ranges
from toolkit.engine.cache_scope import CacheScope
from toolkit.engine.config import EngineConfig
from toolkit.engine.kv_cache_config import compute_kv_cache_config
from toolkit.engine.kv_cache_manager import KVCacheManager
from toolkit.engine.outputs import TokenUpdate
from toolkit.engine.recurrent_state import RecurrentStateConfig
from toolkit.engine.scheduler import Scheduler
from toolkit.errors import LoadError
from toolkit.models import get_kv_cache_groups
from toolkit.models.synthetic import random_checkpoint
from toolkit.models.weight_shapes import get_state_slot_bytes
from toolkit_kernels.interface import BatchLimits
from toolkit_kernels.recurrent import MAX_STATE_LAG, RecurrentTask
from toolkit_kernels.reference import TorchKernels

HYBRID_CONFIG = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


class RecurrentSchedulerMachine(SchedulerMachine):
    """A mock slot holds the tokens that its state covers, and a ring buffer of (position, token id)."""

    @initialize(
        token_budget=st.sampled_from([7, 40, 500]),
        logits_budget=st.sampled_from([2, 50]),
        num_slots=st.sampled_from([2, 4, 12]),
    )
    def create(self, token_budget, logits_budget, num_slots):
        self.limits, self.windows = BatchLimits(token_budget, 4, logits_budget, NUM_BLOCKS), [None]
        config = RecurrentStateConfig(num_slots, snapshot_interval=64)
        self.manager = KVCacheManager([2 * NUM_BLOCKS], [None], recurrent_state=config)
        self.scheduler = Scheduler(self.manager, self.limits, self.propose_drafts)
        self.kv_cache, self.sequences, self.random, self.slots = {}, [], None, {}

    def propose_drafts(self, sequences, batch_size, num_tokens):
        for sequence in sequences if self.random else ():
            yield sequence, [self.random.randrange(2) for _ in range(self.random.choice([0, 1, 3, 45]))]

    def execute_model(self, output):
        super().execute_model(output)
        for source, target in output.recurrent_step.slots_to_copy:
            self.slots[target] = self.slots[source]
        tasks = list(map(RecurrentTask._make, output.recurrent_step.tasks.tolist()))
        assert len({task.slot for task in tasks}) == len(tasks)
        for sequence, task in zip(output.sequences, tasks, strict=True):
            state, ring = self.slots.get(task.slot, ([], {}))
            token_ids = state.copy() if task.state_position else []
            assert len(token_ids) == task.state_position <= task.commit_position
            for position in range(task.state_position, task.position):
                stored_position, token_id = ring[position % MAX_STATE_LAG]
                assert stored_position == position
                token_ids.append(token_id)
            assert token_ids == sequence.token_ids[: task.position]
            token_ids += output.input_ids[task.first_token : task.first_token + task.num_tokens].tolist()
            written = {i % MAX_STATE_LAG: (i, token_ids[i]) for i in range(task.position, len(token_ids))}
            self.slots[task.slot] = token_ids[: task.commit_position], ring | written

    @invariant()
    def check_every_block_is_referenced_or_free(self):
        blocks = {block_id for sequence in self.scheduler.running for block_id in sequence.block_tables[0]}
        num_used = len(blocks) + len(self.scheduler.running)
        assert num_used + self.manager.num_free_blocks == self.manager.num_blocks
        self.sequences = [*self.scheduler.running, *self.scheduler.waiting]


TestRecurrentScheduler = RecurrentSchedulerMachine.TestCase
TestRecurrentScheduler.settings = settings(
    max_examples=100, stateful_step_count=30, deadline=None, derandomize=True
)


def create_scheduler(num_slots=8):
    manager = KVCacheManager([400], [None], recurrent_state=RecurrentStateConfig(num_slots, 512))
    return Scheduler(manager, BatchLimits(512, 8, 8, 200), lambda sequences, batch_size, num_tokens: ())


def run_prompt(scheduler, prompt_ids, scope=CacheScope()):  # noqa: B008 (it is frozen)
    """Prefill one prompt and finish it. Returns the number of tokens that came from the cache."""
    sequence, num_cached_before = create_sequence(prompt_ids, max_length=4000), scheduler.num_cached_tokens
    sequence.request.cache_scope = scope
    scheduler.add_sequence(sequence)
    while sequence.num_computed_tokens < len(prompt_ids):
        scheduler.schedule()
    scheduler.finish_sequence(sequence)
    return scheduler.num_cached_tokens - num_cached_before


def test_snapshots_are_taken_at_intervals_at_a_prompts_end_and_where_prompts_diverge():
    scheduler, document = create_scheduler(), [9] * 700
    assert run_prompt(scheduler, document + [1] * 100) == 0
    assert run_prompt(scheduler, document + [1] * 150) == 768  # the end of the first prompt
    assert run_prompt(scheduler, document + [2] * 100) == 512  # the interval
    assert run_prompt(scheduler, document + [3] * 100) == 672  # where the last one diverged


def test_snapshots_stay_within_their_cache_scope():
    scheduler, prompt_ids = create_scheduler(), [9] * 100
    assert run_prompt(scheduler, prompt_ids, CacheScope(b"a")) == 0
    assert run_prompt(scheduler, prompt_ids, CacheScope(b"b")) == 0
    assert run_prompt(scheduler, prompt_ids, CacheScope(b"c", inherited_salts=(b"a",))) == 96


def test_least_recently_used_snapshot_is_evicted():
    scheduler = create_scheduler(num_slots=3)
    assert [run_prompt(scheduler, [token_id] * 40) for token_id in (1, 2, 1, 3, 4, 1, 2)] == [
        0,
        0,
        32,
        0,
        0,
        32,
        0,
    ]


def test_equal_prompts_that_arrive_together_are_prefilled_once():
    scheduler = create_scheduler()
    for _ in range(3):
        scheduler.add_sequence(create_sequence([9] * 150))
    output = scheduler.schedule()
    assert get_scheduled_ranges(output) == [(0, 150)]
    scheduler.update_from_output([TokenUpdate(output.sequences[0], 150, [1])])
    assert get_scheduled_ranges(scheduler.schedule()) == [(150, 151), (128, 150), (128, 150)]


@pytest.mark.parametrize("length", [5, 64, 70])
def test_fork_continues_from_the_state_of_its_suspended_parent(length):
    scheduler = create_scheduler()
    scheduler.add_sequence(parent := create_sequence([9] * length))
    scheduler.schedule()
    scheduler.suspend_sequence(parent)
    fork = create_sequence([9] * length + [1, 2])
    fork.fork_length, fork.num_reported_tokens = length, length + 1
    scheduler.add_sequence(fork)
    assert get_scheduled_ranges(scheduler.schedule()) == [(length, length + 2)]


def test_slots_and_blocks_fit_the_memory_budget():
    checkpoint, kernels = random_checkpoint("Qwen3.5-27B"), TorchKernels(torch.bfloat16)
    limits, weight_bytes = BatchLimits(512, 64, 144, 8192), checkpoint.weight_bytes(kernels)
    config = compute_kv_cache_config(checkpoint, kernels, limits, EngineConfig(), weight_bytes + 20 * 2**30)
    (group,), slot_bytes = (
        get_kv_cache_groups(checkpoint.config),
        get_state_slot_bytes(checkpoint.config, kernels.recurrent_input_dtype),
    )
    assert slot_bytes == 48 * 4 * (48 * 128 * 128 + (MAX_STATE_LAG + 3) * (10240 + 96))
    assert config.num_state_slots > 8
    used_bytes = config.num_state_slots * slot_bytes + config.num_blocks[0] * group.get_block_bytes(
        kernels.dtype
    )
    assert 4.5 * 2**30 < used_bytes < 5 * 2**30 + slot_bytes  # a quarter of the free memory, on a CPU
    with pytest.raises(LoadError, match="Out of memory"):
        compute_kv_cache_config(checkpoint, kernels, limits, EngineConfig(), weight_bytes + 2 * slot_bytes)


def assert_batch_invariance(monkeypatch, seed, is_overlapped):
    assert seed % 3 == 2, "only these seeds use the config that is replaced here"
    monkeypatch.setattr(test_mixtures, "SLIDING_WINDOW_CONFIG", HYBRID_CONFIG)
    assert test_mixtures.assert_batch_invariance(seed, is_overlapped).steps


def test_overlapped_batched_output_equals_unbatched_output_bitwise(monkeypatch):
    assert_batch_invariance(monkeypatch, seed=5, is_overlapped=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 60, 3))
@pytest.mark.parametrize("is_overlapped", [False, True])
def test_batch_invariance_for_more_seeds(monkeypatch, seed, is_overlapped):
    assert_batch_invariance(monkeypatch, seed, is_overlapped)
