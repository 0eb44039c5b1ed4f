"""One calling convention for `forward`, whose keywords differ between architectures and library versions."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class ModelOutput(NamedTuple):
    logits: Tensor  # [batch, logits indices, vocabulary]
    cache: Any
    hidden_states: Sequence[Tensor]  # each [batch, tokens, hidden]; empty unless requested


class ModelCaller:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device = model.device
        self._keywords = inspect.signature(model.forward).parameters.keys()
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._keywords), None)

    def run_forward(
        self,
        input_ids: Tensor,
        logits_indices: Sequence[int],
        *,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        use_cache: bool = False,
        output_hidden_states: bool = False,
    ) -> ModelOutput:
        """`input_ids` is [batch, tokens], and `logits_indices` select among the tokens."""
        indices = torch.tensor(logits_indices, dtype=torch.long, device=self.device)
        optional_inputs = {
            "position_ids": position_ids,
            "attention_mask": attention_mask,
            "logits_to_keep": indices,
            "use_cache": use_cache,
            "return_dict": True,
            self._cache_name: cache,
        }
        inputs = {
            name: value
            for name, value in optional_inputs.items()
            if value is not None and name is not None and name in self._keywords
        }
        with torch.inference_mode():
            output = self.model(input_ids=input_ids, output_hidden_states=output_hidden_states, **inputs)
        fields = dict(output.items())  # asking `output` itself for a former name logs a deprecation warning
        return ModelOutput(
            output.logits if "logits_to_keep" in inputs else output.logits[:, indices],
            next((fields[name] for name in _CACHE_NAMES if name in fields), cache),
            fields.get("hidden_states") or (),
        )
