"""The names that docs/api.md documents, in its order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """A function or class. Every member without a leading underscore is documented, unless excluded here."""

    path: str  # "module:name"; the module of an exported name is "toolkit"
    internal: tuple[str, ...] = ()  # members that only other modules use
    only: tuple[str, ...] = ()  # the members for users, in a class that is mostly internal
    shows_defaults: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    guides: str  # Markdown links
    entries: list[Entry]


SECTIONS = [
    Section(
        "Generation",
        "[Python](python.md), [Decoding research](research.md)",
        [
            Entry("toolkit:Engine", internal=("core", "kernels", "progress")),
            Entry("toolkit:EngineConfig", internal=("from_kwargs", "to_kwargs"), shows_defaults=True),
            Entry(
                "toolkit:Options",
                internal=(
                    "constrained",
                    "filters_logits",
                    "must_call",
                    "apply_stopping_defaults",
                    "from_kwargs",
                ),
                shows_defaults=True,
            ),
            Entry("toolkit:Seams", shows_defaults=True),
            Entry("toolkit.engine.request:Request", only=("prompt_ids", "options", "max_tokens")),
            Entry("toolkit.engine.request_handle:RequestHandle", only=("cancel",)),
            Entry("toolkit.engine.core:EngineStats"),
        ],
    ),
    Section(
        "Output",
        "[Replies](replies.md), [Formats](formats.md)",
        [
            Entry("toolkit:Reply"),
            Entry("toolkit:Chunk"),
            Entry("toolkit.output.records:Token"),
            Entry("toolkit.output.records:ToolCall"),
            Entry("toolkit:parse_output"),
        ],
    ),
    Section(
        "Tokenizers and grammars",
        "[Tokenizers](tokenizers.md), [Constraints](constraints.md)",
        [
            Entry("toolkit:load_tokenizer"),
            Entry("toolkit.tokens:Tokenizer", internal=("codec", "mistral_chat", "reasoning_tags")),
            Entry("toolkit:TokenTable"),
            Entry("toolkit:compile_grammar"),
            Entry("toolkit.grammar:Grammar", only=("unenforced", "allows", "accepts", "parse")),
        ],
    ),
    Section(
        "Serving and batch jobs",
        "[Server](server.md), [Batch jobs](batch.md)",
        [
            Entry("toolkit:serve"),
            Entry("toolkit.server.launcher:Server"),
            Entry("toolkit:run_batch"),
            Entry("toolkit.batch.job:BatchSummary"),
            Entry("toolkit:answer_dataset"),
        ],
    ),
    Section(
        "Reports",
        "[Instruments](instruments.md#reports)",
        [
            Entry("toolkit.instruments.report:Report", internal=("build_blocks", "to_records", "to_details")),
            Entry("toolkit:load_report"),
            Entry("toolkit.instruments.saved_report:SavedReport", internal=("kind",)),
        ],
    ),
    Section(
        "Traces",
        "[Traces](traces.md)",
        [
            Entry("toolkit:trace_grammar"),
            Entry("toolkit.instruments.grammar.report:GrammarTrace", internal=("traced", "selected_index")),
            Entry("toolkit.instruments.grammar.records:Step"),
            Entry("toolkit.instruments.grammar.records:Ending"),
            Entry("toolkit:trace_stream"),
            Entry("toolkit.instruments.stream.report:StreamTrace"),
            Entry("toolkit.instruments.stream.report:StreamStep"),
        ],
    ),
    Section(
        "Tokenizer instruments",
        "[Diff and audit](diff-and-audit.md)",
        [
            Entry("toolkit:diff_tokenizers"),
            Entry("toolkit.instruments.diff.report:TokenizerDiff"),
            Entry("toolkit:audit_tokenizer"),
            Entry("toolkit.instruments.audit.report:TokenizerAudit"),
        ],
    ),
    Section(
        "Server instruments",
        "[Probe](probe.md), [Compare](compare.md), [Inspect](inspect.md)",
        [
            Entry("toolkit:probe"),
            Entry("toolkit.instruments.probe.report:ProbeReport"),
            Entry("toolkit.instruments.probe.report:ServerResults"),
            Entry("toolkit.instruments.probe.check:CheckResult"),
            Entry("toolkit:compare_engines"),
            Entry("toolkit.instruments.compare.report:EngineComparison"),
            Entry("toolkit:inspect_response"),
            Entry("toolkit.instruments.inspection.report:ResponseInspection"),
        ],
    ),
    Section(
        "Measurements",
        "[Distortion](distortion.md), [Speed](speed.md)",
        [
            Entry("toolkit:measure_distortion"),
            Entry("toolkit.instruments.distortion.report:Distortion"),
            Entry("toolkit.instruments.distortion.report:PathSummary"),
            Entry("toolkit:profile"),
            Entry("toolkit.bench.profiler:Profile"),
        ],
    ),
    Section(
        "Errors",
        "[Python](python.md#errors)",
        [
            Entry("toolkit:TokenglassError"),
            Entry("toolkit.errors:LoadError"),
            Entry("toolkit.models:UnsupportedModelError"),
            Entry("toolkit.errors:RequestError"),
            Entry("toolkit.errors:GrammarError"),
            Entry("toolkit.engine.context_length:ContextLengthError"),
            Entry("toolkit.errors:EngineError"),
        ],
    ),
]
