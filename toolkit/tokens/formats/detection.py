"""Finds the format in which a chat template wrote a probe call, by parsing that call back."""

import json
from typing import Any, NamedTuple

from toolkit.tokens.formats.calls import CallParser
from toolkit.tokens.formats.catalog import TOOL_CALL_FORMATS
from toolkit.tokens.formats.markup import expand_choices, list_triggers, write_text
from toolkit.tokens.formats.reader import Reader
from toolkit.tokens.formats.signatures import ToolSignatures
from toolkit.tokens.formats.values import is_json, run_to_end
from toolkit.tokens.layout import ToolCallFormat, ValueSyntax
from toolkit.tokens.template_probe import ARGUMENT, TOOL_NAME

PROBE_ARGUMENTS = {"x": ARGUMENT, "y": ["qz_item"]}  # the list shows the syntax of values
_PROBE_SIGNATURES = ToolSignatures({TOOL_NAME: lambda: {"properties": {"y": {"type": "array"}}}})


class ProbeCall(NamedTuple):
    call_format: ToolCallFormat
    text: str


def find_probe_call(text: str, arguments: dict[str, Any]) -> ProbeCall | None:
    """The call to the probe tool with `arguments` in a rendered chat, if any format can parse it."""
    calls = [call for variant in TOOL_CALL_FORMATS if (call := _parse_probe_call(variant, text, arguments))]
    return max(calls, key=_rank_variant, default=None)


def _parse_probe_call(call_format: ToolCallFormat, text: str, arguments: dict[str, Any]) -> ProbeCall | None:
    for trigger in list_triggers(call_format.first_header):
        if (start := text.find(write_text(trigger, TOOL_NAME).strip())) < 0:
            continue
        reader = Reader()
        reader.unread, reader.is_at_end = text[start:], True
        parser = CallParser(reader, call_format, (), _PROBE_SIGNATURES)
        if (
            run_to_end(parser.parse_section(at_start=True))
            and not parser.error
            and parser.names == [TOOL_NAME]
        ):
            (parsed,) = parser.list_arguments()
            if is_json(parsed) and json.loads(parsed) == arguments:
                return ProbeCall(call_format, text[start : start + reader.num_parsed_characters])
    return None


def _rank_variant(call: ProbeCall) -> tuple[bool, bool, bool]:
    """The parser accepts more than the grammar, so the best variant matches the text exactly."""
    arguments = call.call_format.arguments
    parameter_open = expand_choices(arguments.string_open or arguments.parameter_open)[0]
    return (
        all(marker.text in call.text for marker in call.call_format.markers),
        arguments.is_json or write_text(parameter_open, key="x") in call.text,
        (arguments.syntax == ValueSyntax.PYTHON) == ("['" in call.text),
    )
