"""The FastAPI application and its routes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from toolkit.protocol import tokenization
from toolkit.protocol.anthropic.messages import count_tokens
from toolkit.protocol.endpoints import BODY_CLASS_BY_URL, COUNT_TOKENS_URL, parse_request
from toolkit.protocol.errors import ApiError, Json
from toolkit.protocol.limits import MAX_QUOTED_LENGTH
from toolkit.protocol.model_names import resolve_model_name
from toolkit.protocol.parsing import parse_json
from toolkit.protocol.serving import ServingRequest, prepare_request
from toolkit.server.cache_scopes import CacheScopes
from toolkit.server.connection import cancel_on_disconnect, receive_body
from toolkit.server.metrics import Metrics
from toolkit.server.middleware import AdmissionLimiter, RequestMiddleware, build_error_response
from toolkit.server.openapi import complete_openapi_schema
from toolkit.server.preparation import PreparationPool, classify_request
from toolkit.server.streaming import FlushTimer, GenerationResponse, build_json_response

if TYPE_CHECKING:
    from toolkit.engine.engine import Engine

MAX_INLINE_PARSE_BYTES = 2**14  # parsing such a body on the event loop costs less than a thread switch


def create_app(
    engine: "Engine",
    pool: PreparationPool,
    *,
    served_names: Sequence[str],
    api_keys: Sequence[str],
    reasoning_parser: str,
    max_queue: int,
) -> FastAPI:
    # The interactive docs would load scripts from other sites, so only /openapi.json is served.
    app = FastAPI(title="Tokenglass", docs_url=None, redoc_url=None, redirect_slashes=False)
    limiter, metrics, start_time = AdmissionLimiter(max_queue), Metrics(engine), int(time.time())
    cache_scopes, flush_timer = CacheScopes(engine.tokenizer), FlushTimer()
    app.add_middleware(RequestMiddleware, api_keys=api_keys, limiter=limiter, metrics=metrics)

    async def admit_and_receive_body(request: Request) -> bytes:
        limiter.reserve_slots(request.scope, 1)
        return await receive_body(request)

    def check_engine_health() -> None:
        if engine.failure is not None:
            message = f"The engine crashed with {type(engine.failure).__name__}; restart the server."
            raise ApiError(503, message, "engine_dead")
        if engine.closed:
            raise ApiError(503, "The engine is closed; restart the server.", "engine_dead")

    def build_model_card(name: str) -> Json:
        return {"id": name, "object": "model", "created": start_time, "owned_by": "tokenglass",
                "max_model_len": engine.max_model_len}  # fmt: skip

    async def generate(request: Request) -> Response:
        check_engine_health()
        url = request.scope["route"].path
        client = request.scope.get("api_key_index"), request.client and request.client.host
        data = await admit_and_receive_body(request)
        # Parsed JSON can be 25 times the size of its bytes, so a larger body is queued as bytes.
        parsed = parse_request(url, parse_json(data)) if len(data) <= MAX_INLINE_PARSE_BYTES else None

        def prepare_scoped_request() -> ServingRequest:
            generation_request = parsed or parse_request(url, parse_json(data))
            prepared = prepare_request(
                engine, generation_request, served_names=served_names, reasoning_parser=reasoning_parser
            )
            grant = cache_scopes.grant_scope(
                client, prepared.generation_request, prepared.engine_requests[0].prompt_ids
            )
            prepared.set_cache_scope(grant.scope, grant.on_choice_finished)
            return prepared

        async with cancel_on_disconnect(request.receive):
            if parsed:
                request_class = classify_request(parsed)
            else:
                request_class = await pool.run_preparation(
                    lambda: classify_request(parse_request(url, parse_json(data))), len(data)
                )
            serving_request = await pool.run_preparation(prepare_scoped_request, len(data), request_class)
        limiter.reserve_slots(request.scope, serving_request.choice_count)
        return GenerationResponse(serving_request, flush_timer)

    for generation_url in BODY_CLASS_BY_URL:
        app.post(generation_url)(generate)

    async def run_tokenizer_route(
        request: Request, handler: Callable[["Engine", Any, Sequence[str]], Json]
    ) -> Response:
        data = await admit_and_receive_body(request)
        async with cancel_on_disconnect(request.receive):
            return await pool.run_preparation(
                lambda: build_json_response(handler(engine, parse_json(data), served_names)), len(data)
            )

    @app.post(COUNT_TOKENS_URL)
    async def count_message_tokens(request: Request) -> Response:
        return await run_tokenizer_route(request, count_tokens)

    @app.get("/tokenizer_info")
    async def get_tokenizer_info() -> Response:
        return build_json_response(tokenization.describe_tokenizer(engine))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await run_tokenizer_route(request, tokenization.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await run_tokenizer_route(request, tokenization.detokenize)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return build_json_response({"object": "list", "data": list(map(build_model_card, served_names))})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return build_json_response(build_model_card(resolve_model_name(name, served_names)))

    @app.get("/health")
    async def get_health() -> Response:
        check_engine_health()
        return build_json_response({"status": "ok"})

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(
            await asyncio.to_thread(generate_latest, metrics.registry), media_type=CONTENT_TYPE_LATEST
        )

    @app.exception_handler(HTTPException)
    async def handle_routing_error(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:MAX_QUOTED_LENGTH]!r}."
        return build_error_response(
            request.scope["path"], ApiError(error.status_code, message), error.headers
        )

    complete_openapi_schema(app)
    return app
