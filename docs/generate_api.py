"""Writes docs/api.md from the docstrings, which are in Google's style. Run it with `make api-reference`."""

import ast
import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import docstring_parser

from docs.api_contents import SECTIONS, Entry

OUTPUT_PATH = Path(__file__).with_name("api.md")
MAX_SIGNATURE_WIDTH = 100
HEADER = """\
<!-- Generated from the docstrings by `make api-reference`. Do not edit. -->

# API reference

Examples assume `import toolkit as tk`, and a loaded `engine`.
"""


class DocstringError(Exception):
    """A public name has no description, or a docstring describes a name that does not exist."""


@dataclass(frozen=True)
class Attribute:
    name: str
    annotation: str = ""  # Python source


def parse_docstring(target: Any, name: str) -> docstring_parser.Docstring:
    text = target.__doc__
    if not text or text.startswith(f"{name}("):  # `dataclass` uses the signature as a missing docstring
        raise DocstringError(f"{name} has no docstring.")
    return docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)


def parse_source(target: Any) -> Any:
    """The definition of a function or class. Its annotations are shorter than the evaluated ones."""
    return ast.parse(textwrap.dedent(inspect.getsource(target))).body[0]


def format_annotation(node: ast.expr | None) -> str:
    if node is None:
        return ""
    return str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)


def format_default(value: Any) -> str:
    return value.__name__ if callable(value) else repr(value).replace("'", '"')


def render_signature(function: Any, name: str) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters))).replace("'", '"')
    prefix = "async " if inspect.iscoroutinefunction(function) else ""
    return_type = format_annotation(parse_source(function).returns)
    suffix = "" if return_type == "None" else f" -> {return_type}"
    lines = textwrap.wrap(f"{prefix}{name}{text}{suffix}", MAX_SIGNATURE_WIDTH, subsequent_indent="    ")
    return "```py\n" + "\n".join(lines) + "\n```"


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def render_row(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([render_row(header), "|" + "---|" * len(header), *map(render_row, rows)])


def get_descriptions(docstring: docstring_parser.Docstring, section: str) -> dict[str, str]:
    """Maps each key of the "param" or "attribute" section, such as "a, b", to its text."""
    return {item.arg_name: item.description or "" for item in docstring.params if item.args[0] == section}


def check_names(owner: str, expected: set[str], descriptions: dict[str, str]) -> None:
    described = {name.lstrip("*") for key in descriptions for name in key.split(", ")}
    if missing := expected - described:
        raise DocstringError(
            f"The docstring of {owner} does not describe {', '.join(sorted(missing))}. "
            "List a member that is not for users under `internal` in docs/api_contents.py."
        )
    if unknown := described - expected:
        raise DocstringError(
            f"The docstring of {owner} describes unknown names: {', '.join(sorted(unknown))}."
        )


def render_arguments(function: Any, name: str, docstring: docstring_parser.Docstring) -> Iterator[str]:
    """A short docstring may describe its arguments in prose. An Args section must be complete."""
    if descriptions := get_descriptions(docstring, "param"):
        check_names(name, inspect.signature(function).parameters.keys() - {"self"}, descriptions)
        rows = [[re.sub(r"[*\w]+", r"`\g<0>`", key), text] for key, text in descriptions.items()]
        yield render_table(["Argument", "Description"], rows)


def extract_example(docstring: str) -> str | None:
    """The block under "Example:". docstring_parser would remove the indentation of a `with` block's body."""
    match = re.search(r"^Example:\n((?: .*\n?|\n)+)", docstring, re.MULTILINE)
    return textwrap.dedent(match[1]).rstrip() if match else None


def render_example(target: Any) -> Iterator[str]:
    if example := extract_example(inspect.cleandoc(target.__doc__)):
        yield f"```py\n{example}\n```"


def render_description(docstring: docstring_parser.Docstring) -> str:
    """A doctest that follows the description without an Example heading is fenced too."""
    return re.sub(r"^>>> .*", r"```py\n\g<0>\n```", docstring.description or "", flags=re.M | re.S).strip()


def render_function(function: Any, name: str) -> Iterator[str]:
    docstring = parse_docstring(function, name)
    yield render_signature(function, name)
    yield render_description(docstring)
    yield from render_arguments(function, name, docstring)
    if docstring.returns:
        yield f"**Returns:** {docstring.returns.description}"
    yield from render_example(function)


def iter_attributes(cls: type) -> Iterator[Attribute]:
    """The fields that the body of `cls` declares, and the attributes that its methods assign."""
    definition = parse_source(cls)
    for node in definition.body:
        if isinstance(node, ast.AnnAssign):
            yield Attribute(ast.unparse(node.target), format_annotation(node.annotation))
    for node in ast.walk(definition):
        match node:
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                yield Attribute(node.attr)


def collect_members(cls: type, entry: Entry, documented_classes: set[type]) -> dict[str, Any]:
    """The public methods, properties and attributes that no documented base class has."""
    members: dict[str, Any] = {}
    inherited_names = {name for base in documented_classes & set(cls.__mro__[1:]) for name in dir(base)}
    for base in cls.__mro__:
        if not base.__module__.startswith(("toolkit", cls.__module__)):
            continue
        if base is not cls and base in documented_classes:
            break
        for attribute in iter_attributes(base):
            members.setdefault(attribute.name, attribute)
        for name in vars(base):
            if isinstance(member := getattr(base, name, None), property | cached_property) or (
                inspect.isroutine(member)
            ):
                members.setdefault(name, member)
    if unknown := {*entry.only, *entry.internal} - members.keys():
        raise DocstringError(f"{cls.__name__} has no member {', '.join(sorted(unknown))}.")
    names = entry.only or [name for name in members if name[0] != "_" and name not in inherited_names]
    return {name: members[name] for name in names if name not in entry.internal}


def render_attributes(cls: type, entry: Entry, members: dict[str, Any]) -> Iterator[str]:
    descriptions = get_descriptions(parse_docstring(cls, cls.__name__), "attribute")
    attributes = {name: member for name, member in members.items() if isinstance(member, Attribute)}
    check_names(cls.__name__, set(attributes), descriptions)
    for name, member in members.items():
        if isinstance(member, property | cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            attributes[name] = Attribute(name, format_annotation(parse_source(getter).returns))
            description = parse_docstring(getter, f"{cls.__name__}.{name}").description or ""
            descriptions[name] = description.partition(">>> ")[0]
    columns = {"Attribute": [f"`{name}`" for name in descriptions]}
    if entry.shows_defaults:
        columns["Default"] = [f"`{format_default(getattr(cls(), name))}`" for name in descriptions]
    elif all(attribute.annotation for attribute in attributes.values()):
        columns["Type"] = [f"`{attributes[name].annotation}`" for name in descriptions]
    columns["Description"] = list(descriptions.values())
    if descriptions:
        yield render_table(list(columns), zip(*columns.values(), strict=True))


def render_class(cls: type, name: str, entry: Entry, documented_classes: set[type]) -> Iterator[str]:
    docstring = parse_docstring(cls, cls.__name__)
    members = collect_members(cls, entry, documented_classes)
    constructor = cls.__init__  # type: ignore[misc]
    if get_descriptions(docstring, "param"):
        yield render_signature(constructor, name)
    yield render_description(docstring)
    remarks = [
        f"It is a subclass of `{base.__name__}`." for base in cls.__bases__ if base in documented_classes
    ]
    if issubclass(cls, Exception):
        remarks.append(f"Import it from `{entry.path.partition(':')[0]}`.")
    if remarks:
        yield " ".join(remarks)
    yield from render_arguments(constructor, name, docstring)
    yield from render_attributes(cls, entry, members)
    yield from render_example(cls)
    for member_name, member in members.items():
        if inspect.isroutine(member) and not isinstance(member, cached_property):
            yield f"#### {cls.__name__}.{member_name}"
            yield from render_function(member, f"{cls.__name__}.{member_name}")


def build_anchors(names: Iterable[str]) -> dict[str, str]:
    """GitHub's anchor for each heading. Names that differ only in case get a numeric suffix."""
    anchors, counts = {}, Counter[str]()
    for name in names:
        slug = name.lower()
        anchors[name] = f"{slug}-{counts[slug]}" if counts[slug] else slug
        counts[slug] += 1
    return anchors


def link_names(block: str, anchors: dict[str, str]) -> str:
    """Link each documented name that is in backticks to its heading."""

    def replace_name(match: re.Match[str]) -> str:
        return f"[{match[0]}](#{anchors[match[1]]})" if match[1] in anchors else match[0]

    return re.sub(r"`(?:tk\.)?(\w+)`", replace_name, block)


def render_page() -> str:
    targets = {entry: resolve_name(entry.path) for section in SECTIONS for entry in section.entries}
    classes = {target for target in targets.values() if inspect.isclass(target)}
    anchors = build_anchors(target.__name__ for target in targets.values())
    index_rows = [
        [section.title, ", ".join(f"`{targets[entry].__name__}`" for entry in section.entries)]
        for section in SECTIONS
    ]
    blocks = [HEADER.strip(), render_table(["Section", "Names"], index_rows)]
    for section in SECTIONS:
        blocks += [f"## {section.title}", f"Guides: {section.guides}."]
        for entry in section.entries:
            target = targets[entry]
            name = entry.path.replace("toolkit:", "tk.").rpartition(":")[2]
            blocks.append(f"### {target.__name__}")
            is_class = inspect.isclass(target)
            blocks += (
                render_class(target, name, entry, classes) if is_class else render_function(target, name)
            )
    return "\n\n".join(link_names(block, anchors) for block in blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), encoding="utf-8")
