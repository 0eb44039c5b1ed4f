"""A pre-norm decoder layer, and the causal language model that stacks them."""

from collections import defaultdict
from collections.abc import Callable

from toolkit.models.config import ModelConfig
from toolkit.models.kv_cache_spec import KVCacheSpec
from toolkit.models.layers.attention import Attention
from toolkit.models.layers.delta_net import GatedDeltaNet
from toolkit.models.layers.embedding import LM_HEAD, Embedding, LMHead
from toolkit.models.layers.mlp import GatedMLP
from toolkit.models.layers.module import ForwardContext, Module
from toolkit.models.layers.moe import SparseMoE
from toolkit.models.layers.norm import RMSNorm
from toolkit_kernels.interface import DeferredLogits, ResidualStream


class DecoderLayer[Mixer: Attention | GatedDeltaNet, MLP: GatedMLP | SparseMoE](Module):
    def __init__(self, config: ModelConfig, prefix: str, self_attn: Mixer, mlp: MLP) -> None:
        self.input_layernorm = RMSNorm.from_config(config, f"{prefix}.input_layernorm")
        self.post_attention_layernorm = RMSNorm.from_config(config, f"{prefix}.post_attention_layernorm")
        self.self_attn = self_attn
        self.mlp = mlp

    def forward[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], residual_stream: ResidualStream[A]
    ) -> None:
        self.self_attn.forward(context, residual_stream, self.input_layernorm)
        self.mlp.forward(context, residual_stream, self.post_attention_layernorm)


class CausalLM(Module):
    def __init__(self, config: ModelConfig, layers: list[DecoderLayer]) -> None:
        self.embed_tokens = Embedding("embed_tokens", config.vocab_size, config.hidden_size)
        self.layers = layers
        self.norm = RMSNorm.from_config(config, "norm")
        self.lm_head = LMHead(LM_HEAD, config.vocab_size, config.hidden_size)

    def group_attention_layers(self) -> dict[KVCacheSpec, list[Attention]]:
        """The KV cache groups, in order of their first layer. Only layers with their own cache are listed."""
        groups: defaultdict[KVCacheSpec, list[Attention]] = defaultdict(list)
        for attention in self.find_modules(Attention):
            if attention.kv_source is None:
                groups[attention.kv_cache_spec].append(attention)
        return dict(groups)

    def forward[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], on_hidden_states: Callable[..., None] | None = None
    ) -> DeferredLogits:
        """`on_hidden_states` gets the terms of each layer's input, and then the final norm's output."""
        residual_stream = ResidualStream(self.embed_inputs(context))
        for layer in self.layers:
            if on_hidden_states:
                terms = residual_stream.residual, residual_stream.pending_update
                on_hidden_states(*(term for term in terms if term is not None))
            layer.forward(context, residual_stream)
        hidden_states = context.kernels.rms_norm(
            residual_stream, context.weights.norms[self.norm], self.norm.eps
        )
        if on_hidden_states:
            on_hidden_states(hidden_states)
        return self.lm_head.forward(context, hidden_states)

    def embed_inputs[A, W, C, B](self, context: ForwardContext[A, W, C, B]) -> A:
        return self.embed_tokens.forward(context)
