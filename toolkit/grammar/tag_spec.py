"""The spec of the `structural_tag` constraint."""

from dataclasses import dataclass

from toolkit.grammar.backend import Backend
from toolkit.grammar.lark.structural_tags import write_structural_tag
from toolkit.grammar.specs import Prepared, SchemaSpec, Spec, TextValidator
from toolkit.grammar.structural_tag import JsonValue, iterate_nodes, parse_structural_tag
from toolkit.grammar.tag_validator import TagValidator
from toolkit.grammar.whitespace import Whitespace


@dataclass(frozen=True)
class StructuralTagSpec(Spec):
    """Like a Lark grammar, it can be ambiguous, so it always runs in a worker."""

    text: str
    strict: bool
    whitespace: Whitespace

    def prepare(self, backend: Backend) -> Prepared:
        root = parse_structural_tag(self.text)
        texts = dict.fromkeys(node.schema_text for node in iterate_nodes(root) if isinstance(node, JsonValue))
        subsets = {text: self._create_schema_spec(text).split_schema(backend) for text in texts}
        schemas = {text: schema for text, (schema, _, _) in subsets.items()}
        unenforced = tuple(keyword for _, _, keywords in subsets.values() for keyword in keywords)
        return (
            write_structural_tag(backend, root, schemas, self.whitespace),
            self.create_validator(),
            unenforced,
        )

    def create_validator(self) -> TextValidator:
        root = parse_structural_tag(self.text)
        return TagValidator(root, lambda text: self._create_schema_spec(text).create_validator()).validate

    def is_small(self) -> bool:
        return False

    def has_bounded_calls(self) -> bool:
        return False

    def _create_schema_spec(self, schema_text: str) -> SchemaSpec:
        return SchemaSpec(schema_text, self.strict, self.whitespace)
