"""The scheduler and the KV cache manager under any order of arrivals, steps, drafts, pauses and aborts."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from toolkit.engine.cache_scope import SHARED_SCOPE, CacheScope
from toolkit.engine.kv_cache_manager import KVCacheManager
from toolkit.engine.model_runner import build_forward_batch
from toolkit.engine.options import Options
from toolkit.engine.outputs import TokenUpdate
from toolkit.engine.scheduler import Scheduler
from toolkit.engine.sequence import SequenceState, TokenLogprobs
from toolkit_kernels.interface import BLOCK_SIZE, BatchLimits

NUM_BLOCKS = 6
SCOPES = [
    SHARED_SCOPE,
    SHARED_SCOPE,
    CacheScope(b"a", (b"",), b"system", 40),
    CacheScope(b"b", (), b"system", 40),
]


def create_sequence(prompt_ids, has_prompt_logprobs=False, max_length=NUM_BLOCKS * BLOCK_SIZE):
    request = SimpleNamespace(
        shared_prefix_length=0,
        on_logits=None,
        on_hidden_states=None,
        options=Options(),
        prompt_ids=prompt_ids,
        max_tokens=max_length - len(prompt_ids),
        first_reported_position=1 if has_prompt_logprobs else len(prompt_ids),
        stop_ids=frozenset(),
        cache_scope=SHARED_SCOPE,
        packed_sampling_params=b"",
        bad_words=None,
        output_grammar=None,
    )
    return SequenceState(request)


def create_scheduler(token_budget, num_blocks=(20,), windows=(None,), max_num_seqs=8):
    limits = BatchLimits(token_budget, max_num_seqs, 8, 200)
    return Scheduler(
        KVCacheManager(num_blocks, windows), limits, lambda sequences, batch_size, num_tokens: ()
    )


def get_scheduled_ranges(output):
    starts, counts = output.num_computed_tokens.tolist(), output.num_scheduled_tokens.tolist()
    return [(start, start + count) for start, count in zip(starts, counts, strict=True)]


class SchedulerMachine(RuleBasedStateMachine):
    """A slot of the mock KV cache holds the whole prefix computed into it, since real keys depend on that."""

    ended_sequences = ()

    @initialize(
        token_budget=st.sampled_from([7, 40, 500]),
        logits_budget=st.sampled_from([2, 50]),
        windows=st.sampled_from([[None], [None, 5], [40], [33, None, 64]]),
    )
    def create(self, token_budget, logits_budget, windows):
        self.limits, self.windows = BatchLimits(token_budget, 4, logits_budget, NUM_BLOCKS), windows
        self.manager = KVCacheManager([NUM_BLOCKS] * len(windows), windows)
        self.scheduler = Scheduler(self.manager, self.limits, self.propose_drafts)
        self.kv_cache, self.sequences, self.random = {}, [], None

    def propose_drafts(self, sequences, batch_size, num_tokens):
        for sequence in sequences if self.random else ():
            yield sequence, [self.random.randrange(2) for _ in range(self.random.randrange(4))]

    @rule(
        prefix_length=st.sampled_from([0, 10, 31, 32, 50, 64, 96]),
        suffix_length=st.integers(1, 33),
        token_id=st.integers(0, 2),
        has_prompt_logprobs=st.booleans(),
        scope=st.sampled_from(SCOPES),
    )
    def add_sequence(self, prefix_length, suffix_length, token_id, has_prompt_logprobs, scope):
        self.sequences.append(
            create_sequence([9] * prefix_length + [token_id] * suffix_length, has_prompt_logprobs)
        )
        self.sequences[-1].request.cache_scope = scope
        self.scheduler.add_sequence(self.sequences[-1])

    @precondition(lambda self: self.ended_sequences)
    @rule(index=st.integers(0, 9), num_dropped_tokens=st.sampled_from([0, 1, 9]))
    def continue_sequence(self, index, num_dropped_tokens):
        """The prompt repeats an earlier output, whose blocks also held rejected draft tokens."""
        token_ids = self.ended_sequences[index % len(self.ended_sequences)].token_ids[:150]
        self.sequences.append(create_sequence([*token_ids[: len(token_ids) - num_dropped_tokens], 0, 1]))
        self.scheduler.add_sequence(self.sequences[-1])

    @precondition(lambda self: self.sequences)
    @rule(random=st.randoms(use_true_random=True), step_count=st.integers(1, 6))
    def run_steps(self, random, step_count):
        self.random = random
        for _ in range(step_count):
            output = self.scheduler.schedule()
            if self.sequences and not self.sequences[0].is_paused:
                assert output.sequences[0] is self.sequences[0], "the oldest sequence always advances"
            if output is not None:
                self.execute_model(output)
                for sequence in output.sequences:
                    self.sample_tokens(sequence)
            self.sequences = [sequence for sequence in self.sequences if not sequence.is_finished]

    @precondition(lambda self: self.sequences)
    @rule()
    def fail_step(self):
        if output := self.scheduler.schedule():
            self.manager.reset_prefix_cache()
            self.scheduler.update_from_output(
                [TokenUpdate.from_error(s, OSError()) for s in output.sequences]
            )
            self.sequences = [sequence for sequence in self.sequences if sequence not in output.sequences]
            self.ended_sequences += output.sequences

    @precondition(lambda self: self.sequences)
    @rule(index=st.integers(0, 9))
    def abort_sequence(self, index):
        self.ended_sequences += (self.sequences.pop(index % len(self.sequences)),)
        self.scheduler.finish_sequence(self.ended_sequences[-1])

    @rule()
    def resume_sequences(self):
        for sequence in self.sequences:
            self.scheduler.resume_sequence(sequence)

    def execute_model(self, output):
        batch, ranges = build_forward_batch(output), get_scheduled_ranges(output)
        assert len(output.sequences) <= self.limits.max_num_seqs
        assert len(batch.input_ids) <= self.limits.max_num_batched_tokens
        assert len(batch.logits_indices) <= self.limits.max_num_logits
        rows = list(output.iter_logits_rows())
        assert [position - 1 for _, position in rows] == batch.positions[batch.logits_indices].tolist()
        assert [output.logits_offsets[s] + position - 1 for s, position in rows] == list(range(len(rows)))
        token_ids = [sequence.token_ids + sequence.spec_token_ids for sequence in output.sequences]
        self.kv_cache |= {
            (group, target * BLOCK_SIZE + offset): self.kv_cache.get((group, source * BLOCK_SIZE + offset))
            for group, source, target in output.blocks_to_copy
            for offset in range(BLOCK_SIZE)
        }
        for index, (start, end) in enumerate(ranges):
            assert start < end and start < output.sequences[index].num_reported_tokens
            tokens = slice(*batch.query_start_loc[index : index + 2])
            assert batch.input_ids[tokens].tolist() == token_ids[index][start:end]
            for group, slots in enumerate(batch.slot_mapping[:, tokens].tolist()):
                for position, slot in enumerate(slots, start):
                    self.kv_cache[group, slot] = token_ids[index][: position + 1]
        for index, (start, end) in enumerate(ranges):
            for group, window in enumerate(self.windows):
                block_table = batch.block_tables[group, index].tolist()
                for position in range(max(0, start - window + 1) if window else 0, end):
                    slot = block_table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
                    assert self.kv_cache[group, slot] == token_ids[index][: position + 1]

    def sample_tokens(self, sequence):
        while sequence.num_reported_tokens <= sequence.num_computed_tokens:
            position = sequence.num_reported_tokens
            if position < len(sequence.token_ids):
                update = TokenUpdate(
                    sequence, position, [sequence.token_ids[position]], [TokenLogprobs(0, [])]
                )
            elif self.random.random() < 0.1:
                return self.scheduler.pause_sequence(sequence)
            else:  # a sampled token, optionally followed by forced tokens
                count = min(self.random.choice([1, 1, 3, 20]), sequence.max_length - position)
                update = TokenUpdate(sequence, position, [self.random.randrange(2) for _ in range(count)])
            self.scheduler.update_from_output([update])
        return None

    @invariant()
    def check_every_block_is_referenced_or_free(self):
        referenced = {
            (group, block_id)
            for sequence in self.sequences
            for group, block_table in enumerate(sequence.block_tables)
            for block_id in block_table[sequence.num_freed_blocks[group] :]
        }
        assert len(referenced) + self.manager.num_free_blocks == self.manager.num_blocks
        assert not any(sequence.block_tables for sequence in self.scheduler.waiting)
        assert {*self.scheduler.running, *self.scheduler.waiting} == set(self.sequences)
        # Only pausing changes the first-come, first-served order.
        queue = [*self.scheduler.running, *self.scheduler.waiting]
        if queue != self.sequences:
            assert self.has_paused
            self.sequences = queue
        self.has_paused = self.has_paused or any(sequence.is_paused for sequence in self.sequences)

    has_paused = False


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=160, stateful_step_count=30, deadline=None, derandomize=True)


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    scheduler = create_scheduler(token_budget=512)
    for token_id in range(3):
        scheduler.add_sequence(create_sequence([9] * 64 + [token_id] * 5))
    assert get_scheduled_ranges(scheduler.schedule()) == [(0, 69), (64, 69), (64, 69)]


@pytest.mark.parametrize(
    ("shared_length", "expected_steps"),
    [
        (50, [[(0, 55)], [(50, 55), (50, 55)]]),
        (35, [[(0, 40), (32, 40), (32, 40)]]),  # three tokens cost less than a step
    ],
)
def test_requests_that_arrive_together_wait_one_step_for_a_partial_block(shared_length, expected_steps):
    scheduler = create_scheduler(token_budget=512)
    for token_id in range(3):
        scheduler.add_sequence(create_sequence([9] * shared_length + [token_id] * 5))
    for expected_ranges in expected_steps:
        output = scheduler.schedule()
        assert get_scheduled_ranges(output) == expected_ranges
        for sequence in output.sequences:
            scheduler.finish_sequence(sequence)


@given(st.lists(st.lists(st.sampled_from([0, 0, 0, 0, 1, 256]), min_size=1, max_size=20), max_size=12))
@settings(max_examples=50, deadline=None, derandomize=True)
def test_cache_hit_is_the_longest_common_prefix_with_any_earlier_prompt(run_lists):
    scheduler, prompts = create_scheduler(512, [200, 200], [None, 7]), [[]]
    for token_ids in run_lists:
        prompt = [token_id for token_id in token_ids for _ in range(5)]
        scheduler.add_sequence(sequence := create_sequence(prompt))
        expected = max(n for other in prompts for n in range(len(prompt)) if other[:n] == prompt[:n])
        assert get_scheduled_ranges(scheduler.schedule()) == [(expected, len(prompt))]
        scheduler.finish_sequence(sequence)
        prompts.append(prompt)


@pytest.mark.parametrize("arrives_together", [False, True])
@pytest.mark.parametrize("prefix_length", [5, 20, 32, 45])
def test_schedule_does_not_depend_on_how_much_of_a_private_text_was_guessed(prefix_length, arrives_together):
    def record_steps(num_correct_tokens):
        scheduler, steps = create_scheduler(token_budget=512), []
        for salt, count in (b"owner", 60), (b"guesser", num_correct_tokens):
            sequence = create_sequence([9] * prefix_length + [1] * count + [2] * (61 - count))
            sequence.request.cache_scope = CacheScope(salt, (), b"system", prefix_length)
            scheduler.add_sequence(sequence)
            while scheduler.waiting and (salt == b"guesser" or not arrives_together):
                output = scheduler.schedule()
                steps.append((get_scheduled_ranges(output), output.blocks_to_copy))
                for scheduled in output.sequences:
                    scheduler.finish_sequence(scheduled)
        assert sequence.num_cached_prompt_tokens == prefix_length or (arrives_together and prefix_length == 5)
        return steps

    assert all(record_steps(count) == record_steps(0) for count in (1, 11, 30, 60))


def test_earlier_turn_is_reused_within_a_block_only_if_it_matches_to_its_end():
    scheduler, turn_ids = create_scheduler(token_budget=512), list(range(50))
    for index, (prompt, expected) in enumerate(
        [(turn_ids, 0), ([*turn_ids[:49], 0, 0], 32), ([*turn_ids, 0, 0], 50)]
    ):
        scheduler.add_sequence(sequence := create_sequence(prompt))
        sequence.request.cache_scope = CacheScope(bytes([index]), inherited_salts=(bytes([0]),))
        assert get_scheduled_ranges(scheduler.schedule()) == [(expected, len(prompt))]
        scheduler.finish_sequence(sequence)


def test_step_mixes_decode_with_a_prefill_chunk():
    scheduler = create_scheduler(token_budget=50)
    scheduler.add_sequence(decoding := create_sequence([1] * 10))
    scheduler.schedule()
    scheduler.update_from_output([TokenUpdate(decoding, 10, [2])])
    scheduler.add_sequence(create_sequence([3] * 150))
    assert get_scheduled_ranges(scheduler.schedule()) == [(10, 11), (0, 49)]


def test_scheduler_output_is_read_only():
    scheduler = create_scheduler(token_budget=50)
    scheduler.add_sequence(create_sequence([1] * 10))
    output = scheduler.schedule()
    for name in (
        "num_computed_tokens",
        "num_scheduled_tokens",
        "input_ids",
        "block_tables",
        "logits_indices",
    ):
        with pytest.raises(ValueError, match="read-only"):
            getattr(output, name)[0] = 0


def test_paused_sequence_yields_its_batch_slot_to_a_waiting_one():
    scheduler = create_scheduler(token_budget=50, max_num_seqs=1)
    first, second = create_sequence([1] * 10), create_sequence([2] * 10)
    scheduler.add_sequence(first)
    scheduler.add_sequence(second)
    assert scheduler.schedule().sequences == (first,)
    scheduler.pause_sequence(first)
    assert scheduler.schedule().sequences == (second,)
    scheduler.resume_sequence(first)
    output = scheduler.schedule()
    assert (output.sequences, get_scheduled_ranges(output)) == ((first,), [(9, 10)])


def test_sliding_window_group_runs_a_sequence_longer_than_its_pool_and_caches_its_end():
    scheduler = create_scheduler(token_budget=64, num_blocks=[200, 6], windows=[None, 64])
    prompt_ids = list(range(3000))
    scheduler.add_sequence(sequence := create_sequence(prompt_ids, max_length=4000))
    while len(sequence.token_ids) < 3010:
        assert scheduler.schedule().sequences == (sequence,)
        if sequence.num_computed_tokens == len(sequence.token_ids):
            scheduler.update_from_output([TokenUpdate(sequence, len(sequence.token_ids), [1])])
    assert scheduler.num_preemptions == 0
    scheduler.finish_sequence(sequence)
    scheduler.add_sequence(create_sequence(prompt_ids, max_length=4000))
    assert get_scheduled_ranges(scheduler.schedule()) == [(2999, 3000)]
