"""A soak test of our own server on loopback: mixed requests, misbehaving clients and a small KV cache."""

import gc
import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil
from tqdm import tqdm

from toolkit.bench.api_clients import IncompleteResponseError
from toolkit.bench.soak_load import LoadGenerator, SoakCheckError
from toolkit.bench.soak_report import SoakReport
from toolkit.client.errors import RequestTimeoutError, TransportError
from toolkit.engine.engine import Engine
from toolkit.errors import RequestError
from toolkit.server.launcher import serve
from toolkit.server.limits import MAX_QUEUE

DRAIN_TIMEOUT_SECONDS = 30
MAX_GROWTH_MIB = 32  # over the second half; the first half fills the bounded caches
# The weight of each request kind. Reports store the keys, and each names a `LoadGenerator.send_<kind>`.
REQUEST_WEIGHTS = {
    "free_text": 15, "choice": 8, "schema": 12, "tool_call": 5, "history": 5, "slow_reader": 2,
    "slow_grammar": 2, "large_schema": 1, "disconnect": 12, "partial_upload": 4,
    "tokenize": 4, "detokenize": 4, "count_tokens": 4, "metadata": 8,
    "unknown_route": 3, "bad_schema": 4, "long_prompt": 3, "broken_json": 4,
}  # fmt: skip


def soak(
    engine: Engine, requests: int = 10_000, concurrency: int = 64, seed: int = 0, progress: bool = False
) -> SoakReport:
    """Serve `engine` and load it from this process. Nothing else may use `engine` meanwhile.

    with tk.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", kv_cache_tokens=1024) as engine:
        print(soak(engine, requests=20, concurrency=4))
    """
    if requests < 1:
        raise RequestError(f"requests must be at least 1, not {requests}.")
    if not 1 <= concurrency <= MAX_QUEUE // 4:
        raise RequestError(f"concurrency must be from 1 to {MAX_QUEUE // 4}, not {concurrency}.")
    kinds = random.Random(seed).choices(list(REQUEST_WEIGHTS), list(REQUEST_WEIGHTS.values()), k=requests)
    problems: list[str] = []
    sent_kinds: list[str] = []
    rss_mib, should_stop = [], False
    progress_bar = tqdm(total=requests, unit="request", leave=False, disable=not progress)

    def run_worker(indices: Iterator[int]) -> None:
        nonlocal should_stop
        while not should_stop and (index := next(indices, None)) is not None:
            kind = kinds[index]
            sent_kinds.append(kind)
            try:
                getattr(load_generator, f"send_{kind}")(f"r{index}x", random.Random(f"{seed} {index}"))
            except (SoakCheckError, IncompleteResponseError, TransportError) as error:
                problems.append(f"request {index} ({kind}): {error}")
                should_stop |= isinstance(error, RequestTimeoutError)
            except (ValueError, LookupError, TypeError) as error:
                problems.append(f"request {index} ({kind}): a malformed response ({error!r})")
            progress_bar.update()

    with serve(engine, drain_seconds=1) as server, ThreadPoolExecutor(concurrency) as pool, progress_bar:
        load_generator = LoadGenerator(server.url, engine)
        try:
            for half in (range(requests // 2), range(requests // 2, requests)):
                list(pool.map(run_worker, [iter(half)] * concurrency))
                problems += _find_leaks(engine)
                gc.collect()
                rss_mib.append(psutil.Process().memory_info().rss / 2**20)
        finally:
            should_stop = True  # so that Ctrl-C does not wait for the remaining requests
    growth_mib = rss_mib[1] - rss_mib[0]
    if growth_mib > MAX_GROWTH_MIB:
        problems.append(f"resident memory growth of {growth_mib:.0f} MiB")
    request_counts = dict(Counter(sent_kinds).most_common())
    return SoakReport(request_counts, concurrency, problems, engine.stats().preemptions, growth_mib)


def _find_leaks(engine: Engine) -> list[str]:
    """Report the sequences and blocks still allocated after the engine has had time to abort disconnects."""
    deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
    while True:
        stats = engine.stats()
        sequence_count, block_count = stats.running + stats.waiting, stats.blocks - stats.free_blocks
        if drafter := engine.core.proposer.model_drafter:
            draft_manager = drafter.model.executor.kv_cache_manager
            block_count += draft_manager.num_blocks - draft_manager.num_free_blocks
        if not sequence_count and not block_count:
            return []
        if time.monotonic() > deadline:
            return [f"{sequence_count} sequences and {block_count} KV cache blocks that were never freed"]
        time.sleep(0.05)
