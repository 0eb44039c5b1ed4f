"""`tk.load_report`. It is in this package because lower layers cannot import every report class."""

from pkgutil import resolve_name

from toolkit.hub import Source
from toolkit.instruments.report_file import read_report_file
from toolkit.instruments.saved_report import SavedReport

# Maps a report kind to a dataclass with `blocks` and `records`, whose `@saved_keys` are the keys of the
# report's `details`. Each class is imported on first use. An unlisted kind is displayed as plain tables.
CONTENT_CLASSES = {
    "benchmark": "toolkit.bench.results:Benchmark",
    "distortion": "toolkit.instruments.distortion.report:Distortion",
    "engine-comparison": "toolkit.instruments.compare.report:EngineComparison",
    "gpu-report": "toolkit.bench.gpu.report:GpuReport",
    "grammar-trace": "toolkit.instruments.grammar.saved:SavedGrammarTrace",
    "probe": "toolkit.instruments.probe.report:ProbeReport",
    "profile": "toolkit.bench.profiler:Profile",
    "response-inspection": "toolkit.instruments.inspection.report:ResponseInspection",
    "soak": "toolkit.bench.soak_report:SoakReport",
    "stream-trace": "toolkit.instruments.stream.report:StreamTrace",
    "tokenizer-audit": "toolkit.instruments.audit.report:TokenizerAudit",
    "tokenizer-diff": "toolkit.instruments.diff.saved:SavedTokenizerDiff",
}


def load_report(path: Source) -> SavedReport:
    """Load a report that was saved as JSON. This needs no model, tokenizer or network.

    Example:
        tk.trace_grammar(engine.tokenizer, regex="[0-9]+", text="4.75").save("trace.json")
        print(tk.load_report("trace.json").finding)
    """
    file = read_report_file(path)
    class_name = CONTENT_CLASSES.get(file.kind)
    return SavedReport(file, resolve_name(class_name) if class_name else None)
