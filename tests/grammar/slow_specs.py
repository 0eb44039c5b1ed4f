"""A constraint whose compilation never ends. Workers unpickle it, so it needs an importable module."""

from dataclasses import dataclass

from toolkit.grammar.specs import RegexSpec


@dataclass(frozen=True)
class EndlessSpec(RegexSpec):
    def is_small(self):
        return False

    def prepare(self, backend):
        while True:
            pass
