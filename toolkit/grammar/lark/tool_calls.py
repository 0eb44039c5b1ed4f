"""Writes a model's tool-call format, and an answer's schema whose keys may come in any order."""

from collections.abc import Mapping

from toolkit.errors import GrammarError
from toolkit.grammar.backend import Backend, Node, Source
from toolkit.grammar.lark.builder import LarkBuilder, Rule
from toolkit.grammar.lark.objects import ObjectWriter
from toolkit.grammar.tools import Tool
from toolkit.grammar.whitespace import Whitespace
from toolkit.tokens.formats.catalog import JSON_ARGUMENTS
from toolkit.tokens.formats.markup import Markup
from toolkit.tokens.layout import ToolCallFormat


def write_tool_calls(
    backend: Backend,
    call_format: ToolCallFormat,
    schemas: Mapping[Tool, Node],
    parallel: bool,
    whitespace: Whitespace,
) -> Source:
    """One or more calls. `schemas` has the enforceable subset of each tool's parameters."""
    builder, arguments = LarkBuilder(backend, call_format.markers), {}
    for tool, schema in schemas.items():
        try:
            arguments[tool.name] = _write_arguments(builder, call_format, tool, schema, whitespace)
        except GrammarError as error:
            raise GrammarError(f"Tool {tool.name!r}: {error}") from None
    call_close = builder.write_alternatives(builder.convert_markup(call_format.call_close))

    def write_call(prefix: Markup) -> str:
        calls = builder.write_alternatives(
            (*header, rule)
            for name, rule in arguments.items()
            for header in builder.convert_markup((prefix, call_format.call_open), name)
        )
        return f"{calls} {call_close}"

    start = write_call(call_format.section_open)
    if parallel and call_format.separator is not None:
        start += f" ({write_call(call_format.separator)})*"
    section_close = builder.write_alternatives(builder.convert_markup(call_format.section_close))
    return builder.build_source(f"{start} {section_close}", whitespace)


def _write_arguments(
    builder: LarkBuilder, call_format: ToolCallFormat, tool: Tool, schema: Node, whitespace: Whitespace
) -> Rule:
    writer = ObjectWriter(builder, schema, call_format.arguments, whitespace)
    rule = writer.write_parameters(tool.is_closed)
    if tool.strict and writer.unenforced:
        raise GrammarError(
            f"The schema is strict, but in the {call_format.name} format {builder.backend.name}'s token "
            f"bitmask cannot enforce {', '.join(sorted(writer.unenforced))}."
        )
    return rule


def write_json_value(builder: LarkBuilder, schema: Node, whitespace: Whitespace) -> Rule:
    return _write_unordered_json(builder, schema, whitespace) or builder.add_schema(schema, {})


def write_json_answer(backend: Backend, schema: Node, whitespace: Whitespace) -> Source:
    builder = LarkBuilder(backend)
    if rule := _write_unordered_json(builder, schema, whitespace):
        return builder.build_source(rule.source, whitespace)
    return Source("json", schema, whitespace=whitespace)


def _write_unordered_json(builder: LarkBuilder, schema: Node, whitespace: Whitespace) -> Rule | None:
    """In the schema's order, an optional key that the model skips is lost, so its object gets any order."""
    writer = ObjectWriter(builder, schema, JSON_ARGUMENTS, whitespace)
    if not writer.needs_any_order([writer.root]):
        return None
    if rule := writer.write_all_rules(lambda: writer.write_value([writer.root])):
        return rule
    raise GrammarError("No JSON value satisfies the schema: a required property has no valid value.")
