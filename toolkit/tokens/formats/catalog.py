"""Every supported format. The parser, the grammar and the detection have no code for a particular one."""

from dataclasses import replace

from toolkit.tokens.formats.markup import (
    AT_START,
    COMMIT,
    KEY,
    NAME,
    SPACE,
    Choice,
    Ignored,
    Lenient,
    Markup,
    make_optional,
)
from toolkit.tokens.layout import GEMMA_QUOTE, ArgumentFormat, Marker, ToolCallFormat, ValueSyntax


def _list_markers(*texts: str) -> tuple[Marker, ...]:
    return tuple(map(Marker, texts))


def _write_json_key(*names: str) -> Markup:
    """The grammar allows only the first of `names`."""
    first, *others = (f'"{name}"' for name in names)
    return Lenient(SPACE), Choice(first, *map(Lenient, others)), Lenient(SPACE), ": "


JSON_ARGUMENTS = ArgumentFormat("{", (KEY, ": "), ", ", "}")
PYTHON_ARGUMENTS = ArgumentFormat("(", (KEY, "="), ", ", ")", ValueSyntax.PYTHON, key_delimiters="=(),")

_COMMA = (Lenient(SPACE), ", ")
_NAME_MEMBER = (_write_json_key("name"), '"', NAME, '"')
# The keys of a call object are in either order in what models write.
_JSON_CALL_OPEN = ("{", Choice((_NAME_MEMBER, _COMMA), Lenient()), _write_json_key("arguments", "parameters"))
_TRAILING_NAME = Lenient((_COMMA, _NAME_MEMBER))
_ID_MEMBER = (_COMMA, _write_json_key("id"), '"', Ignored("[A-Za-z0-9_-]{1,64}"), '"')

HERMES = ToolCallFormat(
    "qwen3-hermes",
    "tagged",
    _list_markers("<tool_call>", "</tool_call>"),
    call_open=("<tool_call>", COMMIT, SPACE, _JSON_CALL_OPEN),
    arguments=JSON_ARGUMENTS,
    call_close=(_TRAILING_NAME, Lenient(_ID_MEMBER), "}", (SPACE, "</tool_call>")),
    separator=SPACE,
)

QWEN_XML = ToolCallFormat(
    "qwen3-xml",
    "json-values",
    HERMES.markers,
    # Qwen3-Coder sometimes omits the first tag.
    call_open=(Choice(("<tool_call>", COMMIT, "\n"), ()), "<function=", NAME, ">", COMMIT),
    arguments=ArgumentFormat(
        open=(),
        parameter_open=("\n<parameter=", KEY, ">"),
        separator=(),
        close="\n</function>",
        key_delimiters=">",
        value_close="</parameter>",
        value_padding="\n",
    ),
    call_close=(Choice("\n</tool_call>", Lenient()),),
    separator=SPACE,
)
QWEN_XML_PYTHON = replace(
    QWEN_XML, form="python-values", arguments=replace(QWEN_XML.arguments, syntax=ValueSyntax.PYTHON)
)

LLAMA_JSON = ToolCallFormat(
    "llama",
    "json",
    _list_markers("<|python_tag|>"),
    call_open=(
        ("{", Choice((), (_write_json_key("type"), '"function"', _COMMA)), _NAME_MEMBER, _COMMA),
        (_write_json_key("parameters", "arguments"), COMMIT),
    ),
    arguments=JSON_ARGUMENTS,
    call_close=("}",),
    separator=Choice("; ", Lenient(Lenient("<|python_tag|>"))),
    section_open=Choice(AT_START, ("<|python_tag|>", Lenient(SPACE))),
)
LLAMA_PYTHONIC = ToolCallFormat(
    "llama",
    "pythonic",
    _list_markers("<|python_start|>", "<|python_end|>"),
    call_open=NAME,
    arguments=replace(PYTHON_ARGUMENTS, open=("(", COMMIT)),
    separator=", ",
    section_open=(Choice(AT_START, ("<|python_start|>", Lenient(SPACE))), "[", Lenient(SPACE)),
    section_close=((Lenient(","), Lenient(SPACE), "]"), Choice((), "<|python_end|>")),
)
LFM_PYTHONIC = replace(
    LLAMA_PYTHONIC,
    form="lfm",
    markers=_list_markers("<|tool_call_start|>", "<|tool_call_end|>"),
    section_open=("<|tool_call_start|>", COMMIT, Lenient(SPACE), "[", Lenient(SPACE)),
    section_close=(LLAMA_PYTHONIC.section_close[0], "<|tool_call_end|>"),
)

MISTRAL_LIST = ToolCallFormat(
    "mistral",
    "list",
    _list_markers("[TOOL_CALLS]"),
    call_open=_JSON_CALL_OPEN,
    arguments=JSON_ARGUMENTS,
    call_close=(_TRAILING_NAME, make_optional(_ID_MEMBER), "}"),
    separator=", ",
    section_open=("[TOOL_CALLS]", COMMIT, SPACE, "[", Lenient(SPACE)),
    section_close=("]",),
)
MISTRAL_NAMED = ToolCallFormat(
    "mistral",
    "named",
    _list_markers("[TOOL_CALLS]", "[ARGS]"),
    call_open=("[TOOL_CALLS]", COMMIT, Lenient(SPACE), NAME, Lenient(SPACE), "[ARGS]", Lenient(SPACE)),
    arguments=JSON_ARGUMENTS,
)
MISTRAL_NAMED_WITH_ID = replace(
    MISTRAL_NAMED,
    form="named-with-id",
    markers=_list_markers("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    call_open=(
        ("[TOOL_CALLS]", COMMIT, Lenient(SPACE), NAME, Lenient(SPACE)),
        (make_optional("[CALL_ID]", Ignored("[A-Za-z0-9]{1,64}")), "[ARGS]", Lenient(SPACE)),
    ),
)

GEMMA4 = ToolCallFormat(
    "gemma4",
    "gemma4",
    _list_markers("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    call_open=("<|tool_call>", COMMIT, Lenient(SPACE), "call:", NAME, Lenient(SPACE)),
    arguments=ArgumentFormat("{", (KEY, ":"), ",", "}", ValueSyntax.GEMMA, key_delimiters=":,{}[]<"),
    call_close=("<tool_call|>",),
)

HARMONY_MARKERS = _list_markers("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>")
_CHANNEL = ("<|channel|>", Choice("commentary", "analysis"))
HARMONY = ToolCallFormat(
    "gpt-oss",
    "harmony",
    HARMONY_MARKERS,
    # Templates put the recipient after the role, and the model mostly after the channel.
    call_open=(
        Choice(
            (Choice(AT_START, "<|start|>assistant"), " to=functions.", COMMIT, NAME, _CHANNEL),
            (Lenient("<|start|>assistant"), _CHANNEL, " to=functions.", COMMIT, NAME),
        ),
        Choice(" json", " <|constrain|>json", "<|constrain|>json", ()),
        ("<|message|>", Lenient(SPACE)),
    ),
    arguments=JSON_ARGUMENTS,
    separator=None,  # <|call|> is an EOS token
)


def _describe_glm(form: str, newline: str) -> ToolCallFormat:
    return ToolCallFormat(
        "glm",
        form,
        (*HERMES.markers, *_list_markers("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")),
        call_open=("<tool_call>", COMMIT, Lenient(SPACE), NAME),
        arguments=ArgumentFormat(
            open=(),
            parameter_open=(
                f"{newline}<arg_key>",
                KEY,
                f"</arg_key>{newline}",
                Lenient(SPACE),
                "<arg_value>",
            ),
            separator=(),
            close=f"{newline}</tool_call>",
            key_delimiters="<",
            value_close="</arg_value>",
        ),
        separator=SPACE,
    )


DEEPSEEK_V3_1 = ToolCallFormat(
    "deepseek",
    "v3.1",
    _list_markers(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁sep｜>",
    ),
    call_open=("<｜tool▁call▁begin｜>", NAME, "<｜tool▁sep｜>", Lenient(SPACE)),
    arguments=JSON_ARGUMENTS,
    call_close=("<｜tool▁call▁end｜>",),
    section_open=("<｜tool▁calls▁begin｜>", COMMIT, Lenient(SPACE)),
    section_close=("<｜tool▁calls▁end｜>",),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    form="v3",
    call_open=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", NAME, "\n```json\n"),
    call_close=("\n```", "<｜tool▁call▁end｜>"),
    separator=SPACE,
)


def _describe_dsml(form: str, prefix: str, section_tag: str) -> ToolCallFormat:
    def describe_parameter_open(is_string: str) -> Markup:
        return f'<{prefix}parameter name="', KEY, f'" string="{is_string}">'

    return ToolCallFormat(
        "deepseek",
        form,
        _list_markers("｜DSML｜"),
        call_open=(f'<{prefix}invoke name="', NAME, '"'),
        arguments=ArgumentFormat(
            open=Choice(">\n", Lenient("/")),  # a call without arguments may be a self-closing tag
            parameter_open=describe_parameter_open("false"),
            string_open=describe_parameter_open("true"),
            separator="\n",
            close=Choice(f"\n</{prefix}invoke>", Lenient(">")),
            key_delimiters='"',
            value_close=f"</{prefix}parameter>",
        ),
        separator="\n",
        section_open=(make_optional("\n\n"), f"<{prefix}{section_tag}>", COMMIT, "\n"),
        section_close=(f"\n</{prefix}{section_tag}>",),
    )


KIMI_K2 = ToolCallFormat(
    "kimi",
    "k2",
    _list_markers(
        *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        *("<|tool_call_begin|>", "<|tool_call_end|>", "<|tool_call_argument_begin|>"),
    ),
    call_open=(
        (
            "<|tool_call_begin|>",
            Lenient(SPACE),
            Choice("functions.", Lenient()),
            NAME,
            ":",
            Ignored("[0-9]{1,9}"),
        ),
        (Lenient(SPACE), "<|tool_call_argument_begin|>", Lenient(SPACE)),
    ),
    arguments=JSON_ARGUMENTS,
    call_close=("<|tool_call_end|>",),
    section_open=("<|tool_calls_section_begin|>", COMMIT, Lenient(SPACE)),
    section_close=("<|tool_calls_section_end|>",),
)

KIMI_K3_MARKERS = _list_markers("<|open|>", "<|close|>", "<|sep|>")
KIMI_K3 = ToolCallFormat(
    "kimi",
    "k3",
    KIMI_K3_MARKERS,
    call_open=('<|open|>call tool="', NAME, '" index="', Ignored("[0-9]{1,9}"), '"<|sep|>'),
    arguments=ArgumentFormat(
        open=(),
        parameter_open=(
            ('<|open|>argument key="', KEY, '" type="'),
            (Choice("number", "integer", "boolean", "null", "array", "object"), '"<|sep|>'),
        ),
        string_open=('<|open|>argument key="', KEY, '" type="string"<|sep|>'),
        separator=(),
        close="<|close|>call<|sep|>",
        key_delimiters='"',
        key_escapes=(("&", "&amp;"), ('"', "&quot;")),
        value_close="<|close|>argument<|sep|>",
    ),
    # The answer's section precedes the calls even if it is empty.
    section_open=(
        make_optional(make_optional("<|open|>response<|sep|>"), "<|close|>response<|sep|>"),
        ("<|open|>tools<|sep|>", COMMIT),
    ),
    section_close=("<|close|>tools<|sep|>", Choice("<|close|>message<|sep|>", Lenient())),
)

TOOL_CALL_FORMATS = (
    HERMES,
    *(QWEN_XML, QWEN_XML_PYTHON),
    *(LLAMA_JSON, LLAMA_PYTHONIC, LFM_PYTHONIC),
    *(MISTRAL_LIST, MISTRAL_NAMED, MISTRAL_NAMED_WITH_ID),
    GEMMA4,
    HARMONY,
    *(_describe_glm("4.5", "\n"), _describe_glm("4.7", "")),
    *(DEEPSEEK_V3, DEEPSEEK_V3_1),
    _describe_dsml("v3.2", "｜DSML｜", "function_calls"),
    _describe_dsml("v4", "｜DSML｜", "tool_calls"),
    _describe_dsml("v4.1", "｜DSML｜ ", "calls"),
    *(KIMI_K2, KIMI_K3),
)
