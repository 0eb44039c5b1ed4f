"""The layers that model families compose."""

from toolkit.models.layers.attention import Attention
from toolkit.models.layers.decoder import CausalLM, DecoderLayer
from toolkit.models.layers.delta_net import GatedDeltaNet
from toolkit.models.layers.embedding import Embedding, LMHead
from toolkit.models.layers.linear import Linear, Projection
from toolkit.models.layers.mlp import GatedMLP
from toolkit.models.layers.module import ForwardContext, Module
from toolkit.models.layers.moe import Experts, SparseMoE
from toolkit.models.layers.norm import RMSNorm
from toolkit.models.layers.parameter import Parameter, Scalar
from toolkit.models.layers.rotary import RotaryEmbedding

__all__ = [
    "Attention",
    "CausalLM",
    "DecoderLayer",
    "Embedding",
    "Experts",
    "ForwardContext",
    "GatedDeltaNet",
    "GatedMLP",
    "LMHead",
    "Linear",
    "Module",
    "Parameter",
    "Projection",
    "RMSNorm",
    "RotaryEmbedding",
    "Scalar",
    "SparseMoE",
]
