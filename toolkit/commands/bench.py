"""`tokenglass bench`: benchmark the engine against transformers and OpenAI-compatible servers."""

import os
import secrets
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import ExitStack, closing
from typing import Any

from toolkit.bench import workloads
from toolkit.commands.arguments import add_engine_arguments, get_engine_kwargs
from toolkit.commands.json_text import parse_json_text
from toolkit.commands.reports import add_report_arguments, output_report
from toolkit.errors import RequestError
from toolkit.hub import read_text


def configure(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "model",
        nargs="?",
        default=workloads.DEMO_MODEL,
        help="a hub id, a directory, or random weights such as random:Qwen3-0.6B",
    )
    add_argument("--workload", nargs="+", choices=list(workloads.WORKLOADS), help="default: extract")
    add_argument(
        "--schemas", metavar="FILE", help='a workload of JSON lines {"schema": ...}, one for each request'
    )
    add_argument(
        "--concurrency",
        nargs="+",
        type=_parse_positive_int,
        default=[1, 16],
        metavar="N",
        help="default: 1 16",
    )
    add_argument("--rounds", type=_parse_positive_int, default=3, metavar="N", help="default: 3")
    add_argument(
        "--requests",
        type=_parse_positive_int,
        default=4,
        metavar="N",
        help="requests per round, raised to the concurrency if lower; default: 4",
    )
    add_argument(
        "--first-task", type=int, metavar="N", help="repeat a run's prompts; default: 0, or random with --url"
    )
    add_argument("--no-stream", action="store_true", help="disable streaming")
    add_argument(
        "--transformers",
        nargs="*",
        choices=["bfloat16", "float16", "float32"],
        help="also benchmark transformers with xgrammar, in these dtypes; default: the engine's",
    )
    add_argument(
        "--url",
        action="append",
        default=[],
        metavar="NAME=URL",
        help="also benchmark a server; may be repeated",
    )
    add_argument(
        "--api-key-variable", metavar="NAME", help="the environment variable with the servers' API key"
    )
    add_engine_arguments(parser)
    add_report_arguments(parser)


def run(args: Namespace) -> int:
    from toolkit.bench import models
    from toolkit.bench.baseline import TransformersConfig, TransformersTarget
    from toolkit.bench.contenders import BenchmarkTarget, PythonApi
    from toolkit.bench.remote import HttpTarget
    from toolkit.bench.timing import Plan, benchmark
    from toolkit_kernels.cpu.host import resolve_num_threads

    selected_workloads = {
        name: workloads.WORKLOADS[name] for name in args.workload or ([] if args.schemas else ["extract"])
    }
    if args.schemas:
        selected_workloads["schemas"] = workloads.create_schema_workload(_read_schemas(args.schemas))
    # A server may have cached the prompts of an earlier run.
    first_task = (secrets.randbelow(10**5) if args.url else 0) if args.first_task is None else args.first_task
    plan = Plan(
        selected_workloads, args.concurrency, args.rounds, args.requests, not args.no_stream, first_task
    )
    api_key = _read_api_key(args.api_key_variable) if args.api_key_variable else None
    servers = [HttpTarget(*_parse_named_url(server), api_key) for server in args.url]

    # Size the KV cache for this run only, since other benchmark targets may share the device.
    max_sequence_length = 4608 if "long-prompt" in selected_workloads else 640
    kv_cache_tokens = max(8192, max(args.concurrency) * max_sequence_length, args.max_model_len or 0)
    engine_kwargs = {"kv_cache_tokens": kv_cache_tokens} | get_engine_kwargs(args)

    with ExitStack() as stack:
        engine = stack.enter_context(models.create_engine(args.model, **engine_kwargs))
        targets: list[BenchmarkTarget] = [PythonApi(engine), *servers]
        if args.transformers is not None:
            kernels = engine.kernels
            num_threads = resolve_num_threads(None)
            for dtype in args.transformers or [str(kernels.dtype).removeprefix("torch.")]:
                setup = TransformersConfig(args.model, dtype, str(kernels.device), num_threads, engine_kwargs)
                targets.append(stack.enter_context(closing(TransformersTarget(setup))))
        report = benchmark(engine, targets, plan)
        exit_status = output_report(report, args)
    return 130 if report.interrupted else exit_status


def _read_api_key(variable_name: str) -> str:
    if not os.environ.get(variable_name):  # the message omits the name, which may be the key by mistake
        raise RequestError("The environment variable that --api-key-variable names is empty or not set.")
    return os.environ[variable_name]


def _parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def _parse_named_url(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    return (name, url) if url and "://" not in name else (text, text)


def _read_schemas(path: str) -> list[dict[str, Any]]:
    schemas = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        value = parse_json_text(line, f"Line {line_number} of {path}")
        if not (isinstance(value, dict) and isinstance(value.get("schema"), dict)):
            raise RequestError(f'Line {line_number} of {path} is not a JSON object with a "schema" object.')
        schemas.append(value["schema"])
    if not schemas:
        raise RequestError(f"{path} contains no schema.")
    return schemas
