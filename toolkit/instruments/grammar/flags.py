"""Detect the problems in a grammar trace. Root causes are ordered before their symptoms."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

from toolkit.grammar.whitespace import normalize_json_prefix
from toolkit.instruments.diff.vocabulary import VocabularyDiff
from toolkit.instruments.grammar.overrides import OVERRIDE_THRESHOLD, find_overrides
from toolkit.instruments.grammar.records import Choice, Comparison, Ending, Flag, Nature, Outcome, Step
from toolkit.instruments.grammar.states import TracedGrammar
from toolkit.instruments.token_view import format_count, quote_token
from toolkit.tokens.table import TokenTable

MIN_LOOP_TOKENS = 8
MAX_LISTED_ITEMS = 8
MAX_LISTED_BYTES = 100  # above this, a list with gaps is replaced by its count
# Some vocabularies encode an indent as one token per space, which can exceed MIN_LOOP_TOKENS.
_INDENT = re.compile(rb"(\r?\n){1,3}[ \t]{1,64}")


def find_flags(
    traced: TracedGrammar,
    token_ids: Sequence[int],
    steps: Sequence[Step],
    ending: Ending,
    comparison: Comparison | None,
) -> list[Flag]:
    kind = ending.outcome.value
    message = f"The text {_describe_ending(ending)}."
    if _is_rejected_only_for_whitespace(traced, token_ids, ending):
        message += ' The whitespace rule is the only cause; whitespace="any" allows this formatting.'
    ending_flags = [Flag(kind, max(len(steps) - 1, 0), message)]
    return [
        *_flag_byte_mismatch(steps),
        *(ending_flags if ending.outcome not in (Outcome.ACCEPTED, Outcome.UNFINISHED) else []),
        *_flag_stricter_mask(traced, ending),
        *_flag_whitespace_loop(steps),
        *(ending_flags if ending.outcome is Outcome.UNFINISHED else []),
        *_flag_control_tokens(steps),
        *_flag_mask_omission(steps),
        *(_flag_backend_differences(traced, steps, ending, comparison) if comparison else []),
        *_flag_wrong_table(traced),
        *_flag_changed_value(traced, steps),
        *_flag_unenforced_keywords(traced),
    ]


def _is_rejected_only_for_whitespace(traced: TracedGrammar, token_ids: Sequence[int], ending: Ending) -> bool:
    if not (traced.is_json and ending.valid and ending.outcome is Outcome.REJECTED):
        return False
    text = b"".join(traced.reference_table.rows[token_id] for token_id in token_ids).decode()
    normalized = normalize_json_prefix(text)
    return normalized != text and traced.grammar.allows(normalized)


def _flag_changed_value(traced: TracedGrammar, steps: Sequence[Step]) -> Iterator[Flag]:
    table = traced.reference_table
    overrides = (
        [item for item in find_overrides(steps, table) if item.lexeme.is_value and not item.opens_quote]
        if traced.is_json
        else []
    )
    largest = max(overrides, key=attrgetter("probability"), default=None)
    if largest and largest.probability > OVERRIDE_THRESHOLD:
        actual, preferred = (
            quote_token(table.rows[id] or table.name(id)) for id in (steps[largest.step].id, largest.token_id)
        )
        message = (
            f"The mask overrode the model inside the value of {largest.lexeme.path}: "
            f"at step {largest.step:,} the text has {actual} instead of {preferred}."
        )
        yield Flag("changed value", largest.step, message)


def _describe_ending(ending: Ending) -> str:
    """Return the predicate of a sentence whose subject is "The text"."""
    location = f"byte {ending.offset:,}" + (f", in {ending.path}" if ending.path else "")
    error = ending.error[0].lower() + ending.error[1:].removesuffix(".") if ending.error else ""
    found, expected = quote_token(ending.found), _describe_expected(ending.expected)
    return {
        Outcome.ACCEPTED: "is accepted",
        Outcome.INVALID: f"passes the mask but not the validator: {error}",
        Outcome.REJECTED: f"is rejected at {location}: found {found}, expected {expected}",
        Outcome.UNFINISHED: f"is a valid prefix but unfinished at {location}: expected {expected}",
        Outcome.EMPTY_MASK: f"reaches an empty mask at {location}; {error}",
    }[ending.outcome]


def _describe_expected(expected: Sequence[bytes]) -> str:
    """Consecutive single bytes are formatted as a range."""
    single_bytes = sorted(data[0] for data in expected if len(data) == 1)
    items = [quote_token(data) for data in expected if len(data) > 1]
    for _, group in groupby(enumerate(single_bytes), key=lambda pair: pair[1] - pair[0]):
        run = [quote_token(bytes([byte])) for _, byte in group]
        items += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    if len(single_bytes) > MAX_LISTED_BYTES and len(items) > 3:
        items = [f"one of {len(single_bytes)} bytes"]
    return (
        _join_items(items + ["the end"] * (b"" in expected), "or") or "bytes that have no single-byte token"
    )


def _join_items(items: Sequence[str], conjunction: str) -> str:
    if len(items) > MAX_LISTED_ITEMS:
        items = [*items[: MAX_LISTED_ITEMS - 1], f"{len(items) - MAX_LISTED_ITEMS + 1} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _flag_byte_mismatch(steps: Sequence[Step]) -> Iterator[Flag]:
    if indices := [i for i, step in enumerate(steps) if step.has_byte_mismatch]:
        first = steps[indices[0]]
        message = (
            f"The grammar misreads {len(indices):,} of {format_count(len(steps), 'token')}: "
            f"at step {indices[0]:,} it maps id {first.id} to {quote_token(first.seen)}, "
            f"but the token's bytes are {quote_token(first.bytes)}."
        )
        yield Flag("misread", indices[0], message)


def _flag_stricter_mask(traced: TracedGrammar, ending: Ending) -> Iterator[Flag]:
    if ending.valid and ending.outcome is Outcome.REJECTED:
        reason = ": a mask fixes whitespace, the order of keys and some escapes" * traced.is_json
        yield Flag(
            "stricter mask", None, f"The text is valid, so the mask is stricter than the constraint{reason}."
        )


def _flag_whitespace_loop(steps: Sequence[Step]) -> Iterator[Flag]:
    def is_indent(run: list[int]) -> bool:
        return run[-1] < len(steps) - 1 and bool(_INDENT.fullmatch(b"".join(steps[i].seen for i in run)))

    is_sampled_whitespace = [step.blank and step.choice is not Choice.FORCED for step in steps]
    runs = [
        list(run) for blank, run in groupby(range(len(steps)), key=is_sampled_whitespace.__getitem__) if blank
    ]
    longest = max((run for run in runs if not is_indent(run)), key=len, default=[])
    if len(longest) >= MIN_LOOP_TOKENS:
        size = format_count(sum(len(steps[i].seen) for i in longest), "byte")
        message = (
            f"The reply loops in whitespace: from step {longest[0]:,} the grammar accepts "
            f"{len(longest):,} consecutive whitespace tokens ({size})."
        )
        yield Flag("whitespace loop", longest[0], message)


def _flag_control_tokens(steps: Sequence[Step]) -> Iterator[Flag]:
    if indices := [i for i, step in enumerate(steps) if step.controls_allowed]:
        worst_index = max(indices, key=lambda i: steps[i].controls_allowed)
        controls = format_count(steps[worst_index].controls_allowed, "control token")
        yield Flag(
            "control tokens",
            worst_index,
            f"The mask allows {controls} as if they were text, at step {worst_index:,}.",
        )


def _flag_mask_omission(steps: Sequence[Step]) -> Iterator[Flag]:
    """Only a mask that forces one token may exclude other tokenizations of the same bytes."""
    if indices := [i for i, step in enumerate(steps) if step.choice is Choice.UNMASKED and step.allowed > 1]:
        token = quote_token(steps[indices[0]].seen)
        yield Flag(
            "mask fault",
            indices[0],
            f"The mask excludes {token} at step {indices[0]:,}, but the matcher accepts it.",
        )


def _flag_backend_differences(
    traced: TracedGrammar, steps: Sequence[Step], ending: Ending, comparison: Comparison
) -> Iterator[Flag]:
    real_differences = [
        difference for difference in comparison.differences if difference.nature is Nature.REAL
    ]
    if (comparison.ending.outcome, comparison.ending.offset) != (ending.outcome, ending.offset):
        other = f"with {comparison.backend} the text {_describe_ending(comparison.ending)}"
        divergence_index = bisect_right(
            steps, min(ending.offset, comparison.ending.offset), key=attrgetter("offset")
        )
        yield Flag("backends disagree", max(divergence_index - 1, 0), f"The backends disagree: {other}.")
    if real_differences:
        largest = max(real_differences, key=attrgetter("count"))
        step_count = format_count(len({difference.step for difference in real_differences}), "step")
        example = quote_token(
            traced.vocabulary.token_bytes[largest.examples[0]]
            or traced.reference_table.name(largest.examples[0])
        )
        message = (
            f"The backends' masks have real differences at {step_count}: at step {largest.step:,} "
            f"only {largest.backend} allows {format_count(largest.count, 'token')}, such as {example}."
        )
        yield Flag("masks differ", largest.step, message)


def _flag_wrong_table(traced: TracedGrammar) -> Iterator[Flag]:
    reference_table, grammar_table = traced.reference_table, traced.vocabulary.table
    if grammar_table is reference_table:
        return
    if cause := _describe_table_difference(reference_table, grammar_table):
        yield Flag("wrong table", None, f"The grammar's table {cause}.")


@lru_cache(maxsize=8)
def _describe_table_difference(reference_table: TokenTable, grammar_table: TokenTable) -> str | None:
    diff = VocabularyDiff(reference_table, grammar_table, has_kinds=False)
    if not diff.groups:
        return None
    return "belongs to another vocabulary" if diff.is_unrelated else f"has {diff.groups[0]}"


def _flag_unenforced_keywords(traced: TracedGrammar) -> Iterator[Flag]:
    if keywords := list(map(str, traced.grammar.unenforced)):
        yield Flag("unenforced", None, f"The mask does not enforce {_join_items(keywords, 'and')}.")
