"""Fixtures recorded from released vLLM versions, and the requests of the three bug reports."""

import json
from typing import Any

from pydantic import BaseModel

from toolkit_data import DATA


def recording(name: str) -> dict[str, Any]:
    """Load a fixture as a JSON object. Its "source" describes how it was recorded.

    >>> "source" in recording("logprobs_vllm_0.8.5")
    True
    """
    return json.loads((DATA / "recorded" / f"{name}.json").read_text(encoding="utf-8"))


class CarDescription(BaseModel):
    brand: str
    model: str
    car_type: str


# Keyword arguments for `Engine.chat`.
CAR_REQUEST: dict[str, Any] = {
    "messages": "Generate a JSON with the brand, model and car_type of the most iconic car from the 90's",
    "json_schema": CarDescription,
    "seed": 42,
}
SENTIMENT_REQUEST: dict[str, Any] = {
    "messages": "Classify this sentiment: vLLM is wonderful!",
    "choices": ["positive", "negative"],
}
# vLLM 0.8.5 computed logprobs after applying the grammar bitmask.
LOGPROBS_REQUEST: dict[str, Any] = {
    "messages": " ",
    "json_schema": {"properties": {}},
    "logprobs": 2,
    "logprobs_mode": "processed",
}

# The streaming bug's report lists these two runs of chunks, from the start and the end of the reasoning.
REPORTED_CHUNKS = (["<th", "i", "nk>\n", "Okay"], ["\n<", "/", "t", "hin", "k", ">\n"])
