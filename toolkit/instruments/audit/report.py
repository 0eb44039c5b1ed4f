"""The result of `audit_tokenizer`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toolkit.instruments.audit.target import Check
from toolkit.instruments.blocks import Block, Heading, Line
from toolkit.instruments.report import Report
from toolkit.instruments.saved_keys import saved_keys, to_saved_dict
from toolkit.instruments.token_view import format_count, format_inline_text


@saved_keys(name="tokenizer", library="library", versions="versions", checks="checks")
@dataclass(frozen=True, repr=False)
class TokenizerAudit(Report):
    """The result of `audit_tokenizer`.

    Attributes:
        name: The tokenizer's name.
        library: The tokenizer class that transformers selected.
        versions: The version of each library that was checked.
        checks: Every check's result, with its `name`. A failed check also has a `problem`, and a workaround
            in `remedy`.
    """

    kind = "tokenizer-audit"

    name: str
    library: str
    versions: dict[str, str]
    checks: list[Check]

    @property
    def traps(self) -> list[Check]:
        """The failed checks."""
        return [check for check in self.checks if check.problem]

    @property
    def ok(self) -> bool:
        return not self.traps

    @property
    def finding(self) -> str:
        checks = format_count(len(self.checks), "check")
        if not self.checks:
            return f"None of the selected checks applies to {self.name}."
        if self.ok:
            return f"The installed libraries pass {checks} on {self.name}."
        largest = max(self.traps, key=lambda check: check.count)
        return f"{len(self.traps)} of {checks} failed for {self.name}: {largest.name} {largest.problem}."

    def build_blocks(self) -> Iterator[Block]:
        versions = ", ".join(f"{package} {version}" for package, version in self.versions.items())
        yield Line(f"Loaded as {self.library}, with {versions}.")
        for check in self.traps:
            yield Heading(f"{check.name} {check.problem}")
            if check.example:
                yield Line(["  For example: ", check.example], "bad")
            yield Line(f"  {check.remedy}", "good")
        if passed := [check.name for check in self.checks if not check.problem]:
            yield Heading("Passed")
            yield Line(f"  {'; '.join(passed)}.")

    def to_records(self) -> list[dict[str, Any]]:
        return [
            {
                "check": check.name,
                "ok": not check.problem,
                "count": check.count,
                "problem": check.problem,
                "example": format_inline_text(check.example) or None,
                "remedy": check.remedy if check.problem else None,
            }
            for check in self.checks
        ]

    def to_details(self) -> dict[str, Any]:
        return to_saved_dict(self) | {"checks": self.to_records()}
