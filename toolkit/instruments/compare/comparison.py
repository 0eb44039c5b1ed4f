"""Runs the stages. A later stage uses the candidate's own prompt ids, so no earlier fault hides it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from toolkit.errors import RequestError
from toolkit.instruments.compare.alignment import align_greedy_output, read_output
from toolkit.instruments.compare.fitting import Fit
from toolkit.instruments.compare.gaps import ObservedSequence, keep_top_logprobs
from toolkit.instruments.compare.numerics import GapMeasurement, check_numerics
from toolkit.instruments.compare.output_checks import GreedyOutput, check_outputs
from toolkit.instruments.compare.prompt_checks import (
    EncodedPrompt,
    check_chat_template,
    check_tokenizer,
    compare_encoding,
    encode_test_texts,
    has_other_vocabulary,
)
from toolkit.instruments.compare.prompts import STORY_REQUEST, build_user_prompt
from toolkit.instruments.compare.report import EngineComparison
from toolkit.instruments.compare.results import STAGES, Stage, StageResult
from toolkit.instruments.compare.sampler_checks import TEST_TEMPERATURE, check_temperature, find_greedy_fault
from toolkit.instruments.compare.target import ChatPrompt, Generation, Prompt, Sampling, Target, TopLogprobs
from toolkit.instruments.compare.transformers_target import TransformersTarget, load_modifiable_target
from toolkit.instruments.diff.text import get_common_prefix_length

MAX_GREEDY_TOKENS = 32
MAX_TOOL_CALL_TOKENS = 96
MAX_SAMPLED_TOKENS = 48
NUM_SAMPLES = 2
MAX_SCORED_PROMPT_POSITIONS = 256  # for each prompt, evenly spaced


@dataclass
class Comparison:
    candidate: Target
    reference: Target
    seed: int

    def __post_init__(self) -> None:
        self._tokenizer = self.reference.tokenizer
        self._results: dict[Stage, StageResult] = {}

    def run(self, prompts: Sequence[Prompt], optional_prompt: Prompt | None) -> EngineComparison:
        """The candidate may reject `optional_prompt`, as a server without a tool parser does."""
        generated = self._generate_greedy(prompts, optional_prompt)
        encodings = [compare_encoding(self.candidate, self.reference, *pair) for pair in generated]
        distinct_encodings = encodings[: len(encodings) - generated[-1][1].is_streamed]
        texts = encode_test_texts(self.candidate, self.reference)
        self._add_results(check_tokenizer(texts, distinct_encodings, self._tokenizer))
        if has_other_vocabulary(texts, self._tokenizer):
            return self._build_report(None, None, "the vocabularies differ")
        self._add_results(
            check_chat_template(distinct_encodings, self._results["tokenizer"], self._tokenizer)
        )

        outputs = [
            self._align_output(encoding, pair[1]) for encoding, pair in zip(encodings, generated, strict=True)
        ]
        self._add_results(*check_outputs(outputs, self._tokenizer))
        greedy_fault = find_greedy_fault([output.generation for output in outputs], self._tokenizer)
        if self._results["detokenizer"].verdict == "differs":  # any text may then misstate the tokens
            outputs = [output for output in outputs if output.has_verified_tokens]
        measurement = self._measure_gaps(outputs, is_greedy=greedy_fault is None)
        if greedy_fault is None and measurement and measurement.exceeds_noise():
            greedy_fault = self._find_nondeterminism(outputs, measurement)
            measurement = None if greedy_fault else measurement
        has_assumed_ids = any(encoding.ids is None for encoding in encodings)
        if not greedy_fault and (measurement is None or (has_assumed_ids and measurement.exceeds_noise())):
            retried = self._measure_without_template(distinct_encodings)
            if measurement and retried and not retried.exceeds_noise():
                self._attribute_route_gap(outputs)
            measurement = retried or measurement

        fit = None
        if measurement is not None:
            fit = measurement.fit_setting() if self._reference_model else None
            self._add_results(*check_numerics(measurement, fit))
        is_same_model = bool(greedy_fault) if measurement is None else not measurement.exceeds_noise()
        self._check_sampler(greedy_fault, is_same_model)
        reason = "greedy decoding is not greedy" if greedy_fault else "the candidate's tokens are unknown"
        return self._build_report(measurement, fit, reason)

    @cached_property
    def _reference_model(self) -> TransformersTarget | None:
        return load_modifiable_target(self.reference)

    @cached_property
    def _noise_model(self) -> TransformersTarget | None:
        return self._reference_model or load_modifiable_target(self.candidate)

    def _add_results(self, *results: StageResult) -> None:
        self._results |= {result.stage: result for result in results}

    def _generate_greedy(
        self, prompts: Sequence[Prompt], optional_prompt: Prompt | None
    ) -> list[tuple[Prompt, Generation]]:
        """One output for each prompt, and then the first prompt's again as a stream."""
        generated = []
        for index, prompt in enumerate(prompts):
            if (generation := self.candidate.generate(prompt, self._build_sampling(prompt))) is None:
                raise RequestError(f"Prompt {index} failed: {self.candidate.describe_rejection()}.")
            generated.append((prompt, generation))
        if optional_prompt and (
            generation := self.candidate.generate(optional_prompt, self._build_sampling(optional_prompt))
        ):
            generated.append((optional_prompt, generation))
        generation = self.candidate.generate(
            prompts[0], replace(self._build_sampling(prompts[0]), stream=True)
        )
        return [*generated, (prompts[0], generation)] if generation and generation.is_streamed else generated

    def _build_sampling(self, prompt: Prompt | list[int]) -> Sampling:
        has_tools = isinstance(prompt, ChatPrompt) and prompt.tools
        return Sampling(MAX_TOOL_CALL_TOKENS if has_tools else MAX_GREEDY_TOKENS, seed=self.seed)

    def _get_prompt_ids(self, encoding: EncodedPrompt) -> list[int] | None:
        """The candidate's ids, or else the reference's, unless the two are known to differ."""
        if encoding.ids:
            return encoding.ids if max(encoding.ids) < len(self._tokenizer) else None
        is_refuted = encoding.differs or self._results["tokenizer"].verdict == "differs"
        return None if is_refuted else encoding.expected_ids

    def _align_output(self, encoding: EncodedPrompt, generation: Generation) -> GreedyOutput:
        if (prompt_ids := self._get_prompt_ids(encoding)) is None:
            return GreedyOutput(encoding.prompt, None, generation, read_output(generation, self.reference))
        return GreedyOutput(
            encoding.prompt,
            prompt_ids,
            generation,
            align_greedy_output(generation, prompt_ids, self.reference),
        )

    def _measure_gaps(self, outputs: Sequence[GreedyOutput], is_greedy: bool = True) -> GapMeasurement | None:
        """None if no position can be compared. A prefix that two sequences share is counted once."""
        sequences: list[ObservedSequence] = []
        for output in outputs:
            if output.prompt_ids is None:
                continue
            ids, prompt_length = output.prompt_ids + output.aligned.ids, len(output.prompt_ids)
            start = max([1, *(get_common_prefix_length(ids, item.ids) for item in sequences)])
            stride = -(-prompt_length // MAX_SCORED_PROMPT_POSITIONS)
            positions = range(start, prompt_length, stride)
            prompt_rows = self.candidate.score(output.prompt_ids, positions) if positions else None
            rows: dict[int, TopLogprobs] = {
                position: row for position, row in zip(positions, prompt_rows or [], strict=False) if row
            }
            for position, row in enumerate(output.aligned.top_logprobs, prompt_length):
                if position >= start and (row or is_greedy):
                    rows[position] = row
            if rows:
                sequences.append(
                    ObservedSequence(ids, {key: keep_top_logprobs(row) for key, row in rows.items()})
                )
        return GapMeasurement(sequences, self.reference, self._noise_model) if sequences else None

    def _find_nondeterminism(
        self, outputs: Sequence[GreedyOutput], measurement: GapMeasurement
    ) -> StageResult | None:
        """Without logprobs, random sampling looks like a different model until a request is repeated."""
        if measurement.has_logprobs.any():
            return None
        unstreamed = [output for output in outputs if not output.generation.is_streamed][:4]
        changed_count = 0
        for output in unstreamed:
            sampling = replace(self._build_sampling(output.prompt), seed=self.seed + 1)
            repeated = self.candidate.generate(output.prompt, sampling)
            changed_count += repeated is not None and repeated.text != output.generation.text
        if 2 * changed_count <= len(unstreamed):  # one output can change at a near tie
            return None
        detail = f"at temperature=0, {changed_count} of {len(unstreamed)} repeated requests gave another text"
        return StageResult("sampler", "differs", detail)

    def _measure_without_template(self, encodings: Sequence[EncodedPrompt]) -> GapMeasurement | None:
        """Send the reference's ids as the prompt."""
        outputs = []
        for encoding in encodings:
            ids = encoding.expected_ids
            generation = self.candidate.generate(ids, self._build_sampling(ids))
            if generation is None or generation.prompt_token_count not in (None, len(ids)):
                return None
            aligned = align_greedy_output(generation, ids, self.reference)
            outputs.append(GreedyOutput(ids, ids, generation, aligned))
        return self._measure_gaps(outputs)

    def _attribute_route_gap(self, outputs: Sequence[GreedyOutput]) -> None:
        """A gap that disappears with a prompt of token ids arises before the forward pass, or after it."""
        if any(self._results[stage].verdict == "differs" for stage in ("chat_template", "tokenizer")):
            return
        texts = [output for output in outputs if output.aligned.ids and not output.generation.token_ids]
        if any(output.lacks_tokens and "\ufffd" not in output.generation.text for output in texts):
            detail = "the text has fewer tokens than the usage counts, and departs from the reference"
            self._add_results(StageResult("detokenizer", "differs", detail))
        else:
            is_chat = any(isinstance(output.prompt, ChatPrompt) for output in outputs)
            detail = "the outputs agree only if the prompt is sent as the reference's token ids"
            self._add_results(StageResult("chat_template" if is_chat else "tokenizer", "differs", detail))

    def _check_sampler(self, greedy_fault: StageResult | None, is_same_model: bool) -> None:
        result = self._test_temperature() if is_same_model else None
        if greedy_fault:
            self._add_results(replace(greedy_fault, setting=result.setting if result else {}))
        else:
            reason = "the reference cannot score the candidate's samples"
            self._add_results(result or StageResult("sampler", "not tested", reason))

    def _test_temperature(self) -> StageResult | None:
        """A prompt of token ids bypasses the template and the parser, so it is tried first."""
        prompt = build_user_prompt(STORY_REQUEST, self._tokenizer)
        prompt_ids: list[int] | None = self.reference.encode_as_reference(prompt)
        token_ids, rows = [], []
        for index in range(NUM_SAMPLES):
            sampling = Sampling(MAX_SAMPLED_TOKENS, TEST_TEMPERATURE, seed=NUM_SAMPLES * self.seed + index)
            generation = self.candidate.generate(prompt_ids, sampling) if prompt_ids else None
            if generation is None and (generation := self.candidate.generate(prompt, sampling)):
                prompt_ids = self._get_prompt_ids(
                    compare_encoding(self.candidate, self.reference, prompt, generation)
                )
            if generation is None or prompt_ids is None:
                return None
            ids = prompt_ids + read_output(generation, self.reference).ids
            # A server may strip the first token's whitespace from the text.
            start = len(prompt_ids) + (not generation.token_ids)
            token_ids += ids[start:]
            rows += self.reference.score_as_reference(ids, range(start, len(ids)))
        return check_temperature(token_ids, rows)

    def _build_report(
        self, measurement: GapMeasurement | None, fit: Fit | None, reason: str
    ) -> EngineComparison:
        """`reason` says why the stages without a result were not tested."""
        return EngineComparison(
            self.candidate.name,
            self.reference.name,
            [self._results.get(stage, StageResult(stage, "not tested", reason)) for stage in STAGES],
            measurement.noise_floor if measurement else None,
            bool(measurement and measurement.model),
            measurement.list_position_gaps(fit) if measurement else [],
        )
