"""A model's hyperparameters. `config_parser.py` reads them from a config.json."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from toolkit.models.rope import QueryScaling, RopeParameters
from toolkit.models.validation import FamilySettings
from toolkit_kernels.interface import AttentionShape


@dataclass(frozen=True)
class ModelConfig:
    family: str
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: AttentionShape
    vocab_size: int  # the width of the logits, which may exceed the tokenizer's size
    max_positions: int
    dtype: torch.dtype
    eps: float
    windows: tuple[int, ...]  # each layer's sliding window; 0 is full attention
    rope: RopeParameters
    query_scaling: QueryScaling | None
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied: bool  # tie_word_embeddings: the LM head may share the embedding's weights
    fp8: Literal["block", "tensor"] | None
    use_input_scales: bool = True  # the static FP8 activation scales, if the checkpoint has them
    mxfp4: bool = False  # of the experts
    stacked_experts: bool = True  # a layer's experts share their tensors; `resolve_layout` detects it
    sliding_rope: RopeParameters | None = None  # replaces `rope` in layers with a sliding window
    zero_centered_norms: bool = False
    family_settings: FamilySettings = field(default_factory=FamilySettings, hash=False)

    def get_family_settings[Schema: FamilySettings](self, schema: type[Schema]) -> Schema:
        assert isinstance(self.family_settings, schema)
        return self.family_settings
