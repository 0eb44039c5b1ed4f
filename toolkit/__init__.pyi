# The lazily loaded names of __init__.py, for type checkers and editors.
from toolkit.batch.distributed import answer_dataset as answer_dataset
from toolkit.batch.job import run_batch as run_batch
from toolkit.bench.profiler import profile as profile
from toolkit.bench.report_loading import load_report as load_report
from toolkit.engine.config import EngineConfig as EngineConfig
from toolkit.engine.engine import Engine as Engine
from toolkit.engine.options import Options as Options
from toolkit.engine.overrides import Seams as Seams
from toolkit.errors import TokenglassError as TokenglassError
from toolkit.grammar import compile_grammar as compile_grammar
from toolkit.instruments.audit import audit_tokenizer as audit_tokenizer
from toolkit.instruments.compare import compare_engines as compare_engines
from toolkit.instruments.diff import diff_tokenizers as diff_tokenizers
from toolkit.instruments.distortion import measure_distortion as measure_distortion
from toolkit.instruments.grammar.trace import trace_grammar as trace_grammar
from toolkit.instruments.inspection import inspect_response as inspect_response
from toolkit.instruments.probe import probe as probe
from toolkit.instruments.stream.trace import trace_stream as trace_stream
from toolkit.output.parsing import parse_output as parse_output
from toolkit.output.records import Chunk as Chunk
from toolkit.output.records import Reply as Reply
from toolkit.server.launcher import serve as serve
from toolkit.tokens import load_tokenizer as load_tokenizer
from toolkit.tokens.table import TokenTable as TokenTable

__version__: str
