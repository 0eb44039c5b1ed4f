"""Position tables: the rotary embedding with its long-context scalings, and Ministral 3's query scale."""

from typing import Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from toolkit.models.errors import make_unsupported_error
from toolkit_kernels.interface import Rope

REQUIRED_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "proportional": (),
}


class QueryScaling(BaseModel):
    """Scales queries by 1 + beta * log(1 + position // original_max_position_embeddings)."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    beta: float
    original_max_position_embeddings: PositiveInt


class RopeParameters(BaseModel):
    """transformers' `rope_parameters`. Length-dependent types are omitted: no static table holds them."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"]
    rope_theta: float = Field(gt=1)
    original_max_position_embeddings: PositiveInt
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    attn_factor: PositiveFloat | None = None  # multiplies YaRN's default attention_factor
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    llama_4_scaling_beta: float | None = None

    @model_validator(mode="after")
    def _check_required_parameters(self) -> Self:
        for name in REQUIRED_PARAMETERS[self.rope_type]:
            if getattr(self, name) is None:
                raise ValueError(f"{self.rope_type} scaling needs {name}")
        if self.attn_factor is not None and self.rope_type != "yarn":
            raise ValueError(f"attn_factor applies to yarn scaling, not to {self.rope_type}")
        return self

    @property
    def scaled_max_positions(self) -> int:
        """The context length with YaRN. Qwen's users enable it without raising max_position_embeddings."""
        scaling_factor = self.factor if self.rope_type == "yarn" and self.factor else 0
        return int(self.original_max_position_embeddings * scaling_factor)

    @property
    def query_scaling(self) -> QueryScaling | None:
        if not self.llama_4_scaling_beta:
            return None
        original = self.original_max_position_embeddings
        return QueryScaling(beta=self.llama_4_scaling_beta, original_max_position_embeddings=original)


def build_rope(
    settings: RopeParameters,
    scaling: QueryScaling | None,
    head_dim: int,
    num_positions: int,
    device: torch.device,
) -> Rope:
    rotary_dim = int(head_dim * settings.partial_rotary_factor)
    is_proportional = settings.rope_type == "proportional"
    if rotary_dim < 2 or (rotary_dim % 2 and not is_proportional):
        raise make_unsupported_error("partial_rotary_factor", settings.partial_rotary_factor)
    if is_proportional:  # the highest frequencies of a whole head's table
        amplitude, all_frequencies = 1.0, _compute_default_frequencies(settings, head_dim)
        inverse_frequencies = all_frequencies[: rotary_dim // 2] / (settings.factor or 1)
    else:
        inverse_frequencies, amplitude = _compute_inverse_frequencies(settings, rotary_dim)
    positions = torch.arange(num_positions, dtype=torch.float32)
    angles = positions[:, None] * inverse_frequencies
    rope = Rope(torch.cat([angles.cos(), angles.sin()], dim=1).mul_(amplitude).to(device))
    if is_proportional:
        rope.pair_offset = head_dim // 2
    if scaling is not None:
        context_indices = positions // scaling.original_max_position_embeddings
        rope.query_scale = (1 + scaling.beta * context_indices.log1p()).to(device)
    return rope


def _compute_default_frequencies(settings: RopeParameters, rotary_dim: int) -> torch.Tensor:
    return 1 / settings.rope_theta ** (torch.arange(0, rotary_dim, 2) / rotary_dim)


def _compute_inverse_frequencies(settings: RopeParameters, rotary_dim: int) -> tuple[torch.Tensor, float]:
    if settings.rope_type == "default":
        return _compute_default_frequencies(settings, rotary_dim), 1.0

    # Import only these two modules: a family's config class would import the slow modeling code.
    from transformers.configuration_utils import PreTrainedConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = PreTrainedConfig()
    config.update(
        {
            "rope_parameters": settings.model_dump(
                exclude_none=True, exclude={"attn_factor", "partial_rotary_factor"}
            ),
            "max_position_embeddings": settings.original_max_position_embeddings,
            "head_dim": rotary_dim,
            "hidden_size": rotary_dim,
            "num_attention_heads": 1,
        }
    )
    inverse_frequencies, amplitude = ROPE_INIT_FUNCTIONS[settings.rope_type](config, torch.device("cpu"))
    # attn_factor is the YaRN reference code's parameter, which transformers ignores. A config that also has
    # attention_factor states the final amplitude there.
    if settings.attn_factor is not None and settings.attention_factor is None:
        amplitude *= settings.attn_factor
    return inverse_frequencies, amplitude
