"""Tokenglass: a token is an id with bytes, and becomes a string only at the last moment."""

import warnings
from importlib import import_module
from typing import Any

__version__ = "0.1.0"  # the build reads this line, so it must stay a literal

# In Jupyter without ipywidgets, the libraries' progress bars warn and then work as text.
warnings.filterwarnings("ignore", "IProgress not found")

# Names load on first use, so that `import toolkit` is instant and the tokenizer instruments never need torch.
_MODULE_BY_NAME = {
    "Engine": "toolkit.engine.engine",
    "EngineConfig": "toolkit.engine.config",
    "Options": "toolkit.engine.options",
    "Seams": "toolkit.engine.overrides",
    "Chunk": "toolkit.output.records",
    "Reply": "toolkit.output.records",
    "TokenglassError": "toolkit.errors",
    "profile": "toolkit.bench.profiler",
    "load_report": "toolkit.bench.report_loading",
    "TokenTable": "toolkit.tokens.table",
    "load_tokenizer": "toolkit.tokens",
    "serve": "toolkit.server.launcher",
    "probe": "toolkit.instruments.probe",
    "compile_grammar": "toolkit.grammar",
    "run_batch": "toolkit.batch.job",
    "answer_dataset": "toolkit.batch.distributed",
    "parse_output": "toolkit.output.parsing",
    "compare_engines": "toolkit.instruments.compare",
    "inspect_response": "toolkit.instruments.inspection",
    "measure_distortion": "toolkit.instruments.distortion",
    "diff_tokenizers": "toolkit.instruments.diff",
    "audit_tokenizer": "toolkit.instruments.audit",
    "trace_grammar": "toolkit.instruments.grammar.trace",
    "trace_stream": "toolkit.instruments.stream.trace",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
