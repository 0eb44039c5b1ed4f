"""What a comparison found at one stage, and at one position."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from toolkit.instruments.saved_keys import saved_keys

Stage = Literal["chat_template", "tokenizer", "rope", "weights", "sampler", "detokenizer", "parser"]
STAGES: tuple[Stage, ...] = get_args(Stage)  # in the order of a request's processing
Verdict = Literal["same", "differs", "not tested"]
SettingValue = int | float | str


@saved_keys(
    stage="stage",
    verdict="verdict",
    detail="detail",
    setting="setting",
    reference_tokens="reference_tokens",
    candidate_tokens="candidate_tokens",
)
@dataclass(frozen=True)
class StageResult:
    stage: Stage
    verdict: Verdict
    detail: str
    setting: dict[str, SettingValue] = field(default_factory=dict)  # makes the reference match the candidate
    # Each side's tokens or text around the first difference
    reference_tokens: list[str] = field(default_factory=list)
    candidate_tokens: list[str] = field(default_factory=list)


@saved_keys(
    sequence_index="sequence",
    position="position",
    token="token",
    gap="gap",
    noise="noise",
    fitted_gap="fitted_gap",
)
@dataclass(frozen=True)
class PositionGap:
    """All gaps are in nats."""

    sequence_index: int
    position: int
    token: str
    gap: float
    noise: float  # the gap that bf16 rounding causes in the reference
    fitted_gap: float | None  # with the fitted setting applied to the reference


def format_setting(setting: dict[str, SettingValue]) -> str:
    """For example, "rope_theta=10000"."""
    return ", ".join(
        f"{name}={value:.10g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in setting.items()
    )
