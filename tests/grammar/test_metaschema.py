import random

from jsonschema import Draft202012Validator
from jsonschema_specifications import REGISTRY

from toolkit.grammar.metaschema import is_valid_2020_schema

VALUES = [
    *(None, True, False, -1, 0, 1, 1.5, 2.0, "", "a", "string", "#a", "a#b", "1a"),
    *([], ["a"], ["a", "a"], ["string", "null"], [1], [True], {}, {"a": 1}, {"a": True}, {"a": ["b", "b"]}),
]
KEYWORDS = sorted(
    {"unknown"}.union(*(REGISTRY.contents(uri)["properties"] for uri in REGISTRY if "/2020-12/" in uri))
)


def test_flattened_metaschema_agrees_with_the_original():
    rng, oracle = random.Random(0), Draft202012Validator(Draft202012Validator.META_SCHEMA)
    leaves = [{keyword: value} for keyword in KEYWORDS for value in VALUES]
    nested = [
        {keyword: container}
        for keyword in KEYWORDS
        for leaf in [{"type": "strnig"}, {"type": "string"}, *rng.sample(leaves, 2)]
        for container in (leaf, [leaf], {"a": leaf})
    ]
    schemas = [*VALUES, *leaves, *nested]
    expected = list(map(oracle.is_valid, schemas))
    assert [
        s for s, is_valid in zip(schemas, expected, strict=True) if is_valid_2020_schema(s) != is_valid
    ] == []
    assert min(expected.count(True), expected.count(False)) > 400
