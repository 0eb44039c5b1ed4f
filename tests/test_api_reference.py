"""docs/api.md is current and complete, and its generator rejects incomplete docstrings."""

from dataclasses import dataclass

import pytest

import toolkit as tk
from docs import generate_api
from docs.api_contents import SECTIONS, Entry


def render_class(cls, **entry_fields):
    return "\n".join(generate_api.render_class(cls, cls.__name__, Entry("", **entry_fields), set()))


def test_page_is_current():
    is_current = generate_api.OUTPUT_PATH.read_text(encoding="utf-8") == generate_api.render_page()
    assert is_current, "docs/api.md is stale; run `make api-reference`."


def test_every_exported_name_has_an_entry():
    paths = {entry.path for section in SECTIONS for entry in section.entries}
    assert [name for name in tk.__all__ if f"toolkit:{name}" not in paths] == []


@dataclass
class NoClassDocstring:
    size: int


@dataclass
class UndescribedField:
    """A class."""

    size: int


class UndescribedInstanceAttribute:
    """A class."""

    def __init__(self):
        self._hidden, self.size = 0, 0


class RemovedAttribute:
    """A class.

    Attributes:
        size: It does not exist.
    """


class NoMethodDocstring:
    """A class."""

    def resize(self): ...


class NoPropertyDocstring:
    """A class."""

    @property
    def size(self): ...


class UndescribedArgument:
    """A class."""

    def resize(self, width, height):
        """A method.

        Args:
            width: Described.
        """


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (NoClassDocstring, "NoClassDocstring has no docstring"),
        (UndescribedField, "does not describe size"),
        (UndescribedInstanceAttribute, "does not describe size"),
        (RemovedAttribute, "unknown names: size"),
        (NoMethodDocstring, "resize has no docstring"),
        (NoPropertyDocstring, "size has no docstring"),
        (UndescribedArgument, "does not describe height"),
    ],
)
def test_incomplete_docstring_is_rejected(cls, message):
    with pytest.raises(generate_api.DocstringError, match=message):
        render_class(cls)


def test_internal_member_is_omitted_and_must_exist():
    assert "resize" not in render_class(NoMethodDocstring, internal=("resize",))
    with pytest.raises(generate_api.DocstringError, match="has no member removed"):
        render_class(NoMethodDocstring, internal=("removed",))


def test_example_keeps_its_indentation():
    docstring = "Summary.\n\nExample:\n    with lock:\n        run()\n"
    assert generate_api.extract_example(docstring) == "with lock:\n    run()"
