"""The schema at /openapi.json. The routes parse their own bodies, so FastAPI cannot infer it."""

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from toolkit.protocol.anthropic.messages import MessagesRequest
from toolkit.protocol.endpoints import BODY_CLASS_BY_URL, COUNT_TOKENS_URL, is_anthropic_url
from toolkit.protocol.parsing import RequestModel
from toolkit.protocol.tokenization import DetokenizeRequest, TokenizeRequest

BODY_CLASS_BY_ROUTE: dict[str, type[RequestModel]] = {
    **BODY_CLASS_BY_URL,
    COUNT_TOKENS_URL: MessagesRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
}


def _describe_error_response(path: str) -> dict:
    keys = ["message", "type"] if is_anthropic_url(path) else ["message", "type", "param", "code"]
    properties = {"error": {"type": "object", "required": keys}}
    schema = {"type": "object", "required": ["error"], "properties": properties}
    return {"description": "Error", "content": {"application/json": {"schema": schema}}}


def complete_openapi_schema(app: FastAPI) -> None:
    """Add request bodies and responses in place; FastAPI caches the schema."""
    document = app.openapi()
    references, schemas = models_json_schema(
        [(body_class, "validation") for body_class in BODY_CLASS_BY_ROUTE.values()],
        ref_template="#/components/schemas/{model}",
    )
    document["components"] = {"schemas": schemas["$defs"]}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            content: dict[str, dict] = {"text/plain" if path == "/metrics" else "application/json": {}}
            if path in BODY_CLASS_BY_URL:
                content["text/event-stream"] = {}
            operation["responses"] = {
                "200": {"description": "Success", "content": content},
                "default": _describe_error_response(path),
            }
            if path in BODY_CLASS_BY_ROUTE:
                schema = references[BODY_CLASS_BY_ROUTE[path], "validation"]
                operation["requestBody"] = {
                    "required": True,
                    "content": {"application/json": {"schema": schema}},
                }
