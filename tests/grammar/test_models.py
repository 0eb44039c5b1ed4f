"""Pydantic models as schemas."""

import datetime
import decimal
import enum
import json
import uuid
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from tests.grammar.matcher_helpers import for_each_backend
from tests.grammar.schema_sets import compile_byte_grammar
from toolkit.errors import GrammarError


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    colour: Colour = Colour.RED


class Owner(BaseModel):
    name: str = Field(alias="Name", max_length=20, description="The legal name")
    born: datetime.date
    seen: datetime.datetime | None = None
    key: uuid.UUID
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    location: tuple[float, float]
    scores: dict[str, int | str]


class Tree(BaseModel):
    value: int
    children: list["Tree"] = []
    twin: "Tree | None" = None


class Bill(BaseModel):
    total: decimal.Decimal
    tags: set[str]


class ExtraAllowed(BaseModel):
    model_config = ConfigDict(extra="allow")
    even: int

    @field_validator("even")
    @classmethod
    def _validate_even(cls, value):
        assert 1 / value and value % 2 == 0, "odd"
        return value


@dataclass
class Point:
    x: int


OWNER = Owner(
    Name="Žofie",
    born=datetime.date(1990, 2, 28),
    seen=datetime.datetime(2024, 5, 1, 12, 30, tzinfo=datetime.UTC),
    key=uuid.UUID(int=7),
    pets=[Cat(kind="cat", lives=9), Dog(kind="dog", colour=Colour.GREEN)],
    location=(1.5, -2.0),
    scores={"a": 1, "b": "none"},
)
TREE = Tree(value=1, children=[Tree(value=2, twin=Tree(value=3))])


def dump_json(instance):
    return json.dumps(instance.model_dump(mode="json", by_alias=True), ensure_ascii=False)


@for_each_backend
@pytest.mark.parametrize("instance", [OWNER, TREE])
def test_parse_returns_a_model_instance(instance, backend):
    grammar = compile_byte_grammar(type(instance), backend=backend, strict=backend == "llguidance")
    assert grammar.allows(dump_json(instance)) and grammar.parse(dump_json(instance)) == instance


@pytest.mark.parametrize(
    ("old", "new"), [('"lives": 9', '"lives": 10'), ("green", "blue"), ("02-28", "13-01"), ('"dog"', '"cat"')]
)
def test_bitmask_enforces_field_types(old, new):
    assert not compile_byte_grammar(Owner).allows(dump_json(OWNER).replace(old, new))


def test_decimal_is_parsed_and_set_uniqueness_is_validated():
    grammar = compile_byte_grammar(Bill)
    assert grammar.parse('{"total": "1.10", "tags": ["a"]}') == Bill(total="1.10", tags={"a"})
    assert grammar.accepts('{"total": 2, "tags": []}') and not grammar.accepts(
        '{"total": 2, "tags": ["a", "a"]}'
    )


def test_additional_properties_require_extra_allow():
    assert compile_byte_grammar(ExtraAllowed).accepts('{"even": 2, "more": 1}')
    assert not compile_byte_grammar(Cat).allows('{"kind": "cat", "lives": 1, "more": 1}')
    assert not compile_byte_grammar(Tree).allows('{"value": 1, "twin": {"value": 2, "more": 1}}')
    assert not compile_byte_grammar(Point).allows('{"x": 1, "more": 1}')


def test_field_validator_error_raises_grammar_error():
    with pytest.raises(GrammarError, match=r"fails model validation at \$\.even: .*odd"):
        compile_byte_grammar(ExtraAllowed).parse('{"even": 3}')
    with pytest.raises(GrammarError, match="ZeroDivisionError"):
        compile_byte_grammar(ExtraAllowed).parse('{"even": 0}')


def test_dataclass_enum_and_union_types_are_supported():
    assert compile_byte_grammar(list[Point]).parse('[{"x": 1}]') == [Point(1)]
    assert compile_byte_grammar(Colour).parse('"red"') is Colour.RED
    assert compile_byte_grammar(Cat | Dog).parse('{"kind": "dog"}') == Dog(kind="dog")


def test_type_without_a_json_schema_is_rejected():
    with pytest.raises(GrammarError, match="has no JSON schema"):
        compile_byte_grammar(type("Plain", (), {}))
    with pytest.raises(GrammarError, match="not JSON"):
        compile_byte_grammar(TREE)


class Circle(BaseModel):
    kind: Literal["circle"] = "circle"
    size: int


class Group(BaseModel):
    kind: Literal["group"] = "group"
    members: list[Annotated["Circle | Group", Field(discriminator="kind")]] = []


class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


@pytest.mark.parametrize(
    ("annotation", "valid", "invalid"),
    [
        (
            Group,
            '{"kind": "group", "members": [{"kind": "circle", "size": 1}]}',
            '{"members": [{"size": 1}]}',
        ),
        (list[decimal.Decimal], '[1.5, "-2.50"]', '["abc"]'),
        (dict[int, str], '{"-1": "a"}', '{"a": "a"}'),
        (dict[Side, int], '{"right": 1}', '{"up": 1}'),
        (dict[Literal["a", "b"], Circle], '{"b": {"size": 1}}', '{"c": {"size": 1}}'),
        (dict[Annotated[str, Field(pattern="^x")], int], '{"xy": 1}', '{"y": 1}'),
    ],
)
def test_bitmask_rejects_json_that_the_model_rejects(annotation, valid, invalid):
    grammar = compile_byte_grammar(annotation, strict=True)
    assert grammar.accepts(valid)
    assert not grammar.allows(invalid)
