"""The request and response shapes of each HTTP API. It needs no web framework; server and batch share it.

    JSON bytes          `parsing.parse_json`
    -> an API's body    `endpoints.parse_request` validates it against the class registered for its URL
    -> GenerationRequest, which is the same for every API (`generation`)
    -> ServingRequest, which holds one engine request for each prompt (`serving`)
    -> engine chunks, which the API's ResponseBuilder turns into a response or server-sent events

A new API is a `GenerationBody`, a `ResponseBuilder` and an entry in `endpoints.BODY_CLASS_BY_URL`.
"""
