"""The Jinja environment of chat templates. It is sandboxed, because a model repository is untrusted.

transformers has such an environment too, but importing it takes ten times as long as importing Jinja.
"""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from toolkit.errors import LoadError
from toolkit.tokens import template_limits


class _GenerationBlock(Extension):
    """`{% generation %}` marks text for training, and does not affect the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """Libraries call hooks such as `__html__` outside the sandbox, so a template may not define any."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys."""
    options: dict[str, Any] = {"ensure_ascii": ensure_ascii, "separators": separators, "sort_keys": sort_keys}
    text = json.dumps(value, **options)
    if indent is None:
        return text
    # Indentation multiplies the length by the depth. The incremental encoder can be stopped, but is slower.
    max_depth = text.count("[") + text.count("{")
    indent_width = len(indent) if isinstance(indent, str) else indent
    if len(text) * max_depth * indent_width <= template_limits.MAX_LENGTH:
        return json.dumps(value, indent=indent, **options)
    return template_limits.join_text(json.JSONEncoder(indent=indent, **options).iterencode(value))


class _Environment(ImmutableSandboxedEnvironment):
    concat = staticmethod(template_limits.join_text)
    intercepted_binops = frozenset({"*", "**"})


_ENVIRONMENT = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols])
_ENVIRONMENT.binop_table.update({"*": template_limits.multiply_values, "**": template_limits.compute_power})
_ENVIRONMENT.filters.update(
    tojson=_to_json, check_deadline=template_limits.check_deadline, check_length=template_limits.check_length
)
_ENVIRONMENT.globals.update(
    raise_exception=_raise_exception,
    strftime_now=lambda date_format: datetime.now().strftime(date_format),
    namespace=_PublicNamespace,
    dict=lambda *args, **kwargs: dict(*args, **kwargs),  # the class itself would expose dict.update
)


def compile_template(source: str) -> tuple[Callable[[dict[str, Any]], str], set[str]]:
    """The function that renders a template, and the names of the variables that it reads."""
    try:
        tree = template_limits.CheckInserter().visit(_ENVIRONMENT.parse(source))
        template = _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))
        variable_names = meta.find_undeclared_variables(_ENVIRONMENT.parse(source))
    except (TemplateError, RecursionError) as error:
        raise LoadError(f"The chat template is not valid Jinja: {str(error).rstrip('.')}.") from None

    def render_template(variables: dict[str, Any]) -> str:
        return template.render(variables | {template_limits.DEADLINE_VARIABLE: template_limits.Deadline()})

    return render_template, variable_names
