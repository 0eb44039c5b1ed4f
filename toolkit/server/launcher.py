"""Starts and stops a server. It has its own thread and event loop, so it also runs inside Jupyter."""

import asyncio
import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Unpack

from toolkit.engine.config import EngineKwargs
from toolkit.engine.engine import Engine
from toolkit.engine.options import Options
from toolkit.errors import RequestError, TokenglassError
from toolkit.protocol.model_names import to_string_list
from toolkit.server.limits import DRAIN_SECONDS, KEEP_ALIVE_SECONDS, MAX_QUEUE, SEND_TIMEOUT_SECONDS
from toolkit.server.preparation import PreparationPool

try:
    import uvicorn

    from toolkit.server.app import create_app
except ModuleNotFoundError as error:
    raise TokenglassError(f"The server requires {error.name}: pip install '.[serve]' in the clone.") from None

SERIALIZATION_THREAD_COUNT = 16  # for responses with many logprobs, and for /metrics


@dataclass(frozen=True)
class Server:
    """A running server, as yielded by `serve`.

    Attributes:
        url: The base URL, without `/v1`.
        engine: The `Engine` that it serves.
    """

    url: str
    engine: Engine


@contextmanager
def serve(
    model: Any,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    api_key: str | Sequence[str] | None = None,
    names: Sequence[str] = (),
    reasoning_parser: str = "auto",
    max_queue: int = MAX_QUEUE,
    drain_seconds: float = DRAIN_SECONDS,
    **engine_options: Unpack[EngineKwargs],
) -> Iterator[Server]:
    """Run the HTTP server on a background thread, for the duration of a `with` block.

    Args:
        model: An `Engine`, which stays open afterwards, or a model to load.
        host: The address to listen on.
        port: The port to listen on. 0 selects a free port.
        api_key: The key that requests must send, or a list with one key for each client.
        names: The model names that requests may use. By default, the engine's `name`.
        reasoning_parser: The default of that option for chats.
        max_queue: The maximum number of sequences in progress. Further requests get status 429.
        drain_seconds: How long requests in progress may continue after the block ends.
        **engine_options: The fields of `EngineConfig`, if `model` is not an `Engine`.

    Example:
        import httpx

        with tk.serve(engine) as server:
            httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hello"}, timeout=60)
    """
    api_keys = [] if api_key is None else to_string_list(api_key)
    if api_key is not None and not (api_keys and all(map(str.strip, api_keys))):
        raise RequestError("The API key is empty; set api_key to a non-empty key, or omit it.")
    if any(key != key.strip() for key in api_keys):  # as from a file saved with CRLF
        raise RequestError("The API key starts or ends with whitespace, which HTTP would drop; remove it.")
    if max_queue < 1:
        raise RequestError(f"max_queue must be at least 1, not {max_queue}.")
    if not drain_seconds >= 0:
        raise RequestError(f"drain_seconds must be non-negative, not {drain_seconds}.")
    Options.from_kwargs({"reasoning_parser": reasoning_parser}, {})
    if isinstance(model, Engine) and engine_options:
        raise RequestError(f"{next(iter(engine_options))} applies to loading, but this engine is loaded.")
    with ExitStack() as stack:
        # First, so that a port in use fails before the model loads.
        listener = stack.enter_context(create_listener(host, port))
        engine = model if isinstance(model, Engine) else stack.enter_context(Engine(model, **engine_options))
        warm_up_engine(engine)
        pool = stack.enter_context(closing(PreparationPool(max_queue)))
        app = create_app(
            engine,
            pool,
            served_names=to_string_list(names) or [engine.name],
            api_keys=api_keys,
            reasoning_parser=reasoning_parser,
            max_queue=max_queue,
        )
        yield Server(stack.enter_context(run_server_thread(app, listener, drain_seconds)), engine)


def create_listener(host: str, port: int) -> socket.socket:
    if not host:  # the socket library would read this as "every interface"
        raise RequestError("The host is empty; use 127.0.0.1, or 0.0.0.0 for every interface.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise RequestError(f"Cannot listen on port {port} of {host}: {error}.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux; connections inherit it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SEND_TIMEOUT_SECONDS * 1000)
    return listener


def warm_up_engine(engine: Engine) -> None:
    """Initialize the chat template, llguidance and the validator before the first request."""
    # A model may lack a template, and an engine may have injected faults. Then each request reports it.
    with suppress(TokenglassError):
        engine.prepare_chat("Hello")
    # Not xgrammar: its fork server imports torch again, which most servers would never use.
    with suppress(TokenglassError):
        schema = {"type": "boolean"}
        engine.generate("Hello", json_schema=schema, max_tokens=8, logprobs=1, reasoning_parser="none")


@contextmanager
def run_server_thread(app: Any, listener: socket.socket, drain_seconds: float) -> Iterator[str]:
    """Yields the URL. The socket already listens, so early connections wait in its backlog."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,  # a query string may hold a prompt or a key
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,  # type: ignore[arg-type]
    )
    server = uvicorn.Server(config)

    def run_event_loop() -> None:
        with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
            runner.get_loop().set_default_executor(
                ThreadPoolExecutor(SERIALIZATION_THREAD_COUNT, "tokenglass-serialize")
            )
            runner.run(server.serve([listener]))

    host, port = listener.getsockname()[:2]
    thread = threading.Thread(target=run_event_loop, name="tokenglass-server", daemon=True)
    thread.start()
    try:
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        server.should_exit = True
        thread.join()
