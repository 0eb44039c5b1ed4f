"""The request fields that force a server to generate a known text."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolkit.client.request_fields import RequestFields, build_object_schema, build_response_format
from toolkit.client.responses import parse_json


@dataclass(frozen=True)
class ForcingMethod:
    name: str
    build_fields: Callable[[str], RequestFields]
    is_plain_text: bool = True  # otherwise the text is wrapped in a JSON object

    def read(self, output: str) -> Any:
        """Extract the forced text from the generated `output`. None if its JSON wrapper is invalid."""
        if self.is_plain_text:
            return output
        value = parse_json(output)
        return value.get("v") if isinstance(value, dict) else None


GUIDED_CHOICE = ForcingMethod("guided_choice", lambda text: {"guided_choice": [text]})
STRUCTURED_OUTPUTS = ForcingMethod(
    "structured_outputs", lambda text: {"structured_outputs": {"choice": [text]}}
)
GRAMMAR = ForcingMethod(
    "grammar", lambda text: {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}
)
RESPONSE_FORMAT = ForcingMethod(
    "response_format",
    lambda text: build_response_format(build_object_schema(v={"enum": [text]})),
    is_plain_text=False,
)

FORCING_METHODS = (GUIDED_CHOICE, STRUCTURED_OUTPUTS, GRAMMAR, RESPONSE_FORMAT)  # in order of preference
