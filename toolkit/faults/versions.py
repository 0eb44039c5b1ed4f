"""Hooks for `Engine.with_seams`, by version: each bug's faulty release, its fixes, and Tokenglass."""

from toolkit.engine.overrides import Seams
from toolkit.faults.logprobs import FORMATTERS
from toolkit.faults.streaming import DeltaParser, fixed_count
from toolkit.faults.tables import collapsed_table, lossy_table
from toolkit.grammar.whitespace import UNBOUNDED_WHITESPACE

OURS = "Tokenglass"

GRAMMAR = {
    "0.8.2": Seams(grammar_table=collapsed_table, whitespace=UNBOUNDED_WHITESPACE),
    "0.8.3": Seams(grammar_table=lossy_table, whitespace=UNBOUNDED_WHITESPACE),
    OURS: Seams(),
}
LOGPROBS = {version: Seams(describe_token=formatter) for version, formatter in FORMATTERS.items()} | {
    OURS: Seams()
}
STREAMING = {
    "0.8.5": Seams(hold_back=fixed_count, reasoning_parser=DeltaParser),
    OURS: Seams(),
}
