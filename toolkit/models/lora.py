"""Merging a PEFT LoRA adapter into its base model, one tensor at a time as the weights load."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from toolkit import hub
from toolkit.errors import LoadError
from toolkit.models.checkpoint import Checkpoint, open_checkpoint
from toolkit.models.formats import HF, get_canonical_name
from toolkit.models.lora_config import read_lora_config
from toolkit.models.tensors import FLOAT_DTYPES, StoredTensor, Tensors

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_LORA_TENSOR_NAME = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>A|B|B\.bias|embedding_A|embedding_B|magnitude_vector)(\.weight)?"
)
_VOCAB_WEIGHTS = ("embed_tokens.weight", "lm_head.weight")


def open_adapter(source: hub.Source | hub.Snapshot, *, format: str = "auto") -> Checkpoint:
    """The base model's checkpoint with the adapter merged into it, under the adapter's name and commit."""
    if format not in ("auto", HF.name):  # the Mistral format permutes the rows of Q and K
        raise LoadError(f'An adapter needs its base model in checkpoint_format="hf", not {format!r}.')
    adapter = LoraAdapter(hub.resolve_source(source))
    base = hub.load_adapter_base(adapter.source, partial(open_checkpoint, format=HF.name))
    merged = adapter.merge_into_checkpoint(base)
    if isinstance(source, hub.Snapshot):
        return replace(merged, source=str(source), snapshot=source)
    return replace(merged, source=os.fspath(source), snapshot=None)


class LoraAdapter:
    """An adapter's tensors, by the canonical name of the base tensor that they modify."""

    def __init__(self, source: hub.ResolvedSource) -> None:
        self.source, self._config = source, read_lora_config(source)
        self._replacements: dict[str, Tensor] = {}  # modules_to_save, biases and saved embeddings
        self._base_layer_names: set[str] = set()  # the replacements that a tied weight shares
        self._factors: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)  # by PEFT's module name
        for stored_name, tensor in _read_adapter_weights(source).items():
            peft_name = stored_name.removeprefix("base_model.model.")
            if (name := get_canonical_name(peft_name.replace(".base_layer.", "."))) is None:
                continue  # a vision tower is not loaded
            if match := _LORA_TENSOR_NAME.fullmatch(peft_name):
                self._factors[match["module"]][match["part"]] = tensor
                continue
            self._replacements[name] = tensor
            if ".base_layer." in peft_name:
                self._base_layer_names.add(name)
        if not self._factors and not self._replacements:
            raise LoadError(f"The {ADAPTER_WEIGHTS} of {source} has no tensor of a language model.")

    def merge_into_checkpoint(self, base: Checkpoint) -> Checkpoint:
        config = base.config
        modified_names = {*self._replacements, *map(_get_weight_name, self._factors)}
        # As in PEFT's forward pass, an update of a tied embedding does not apply to the LM head.
        is_untied = config.tied and not modified_names.isdisjoint(_VOCAB_WEIGHTS)
        vocab_size = self._get_vocab_size(_VOCAB_WEIGHTS) or config.vocab_size

        @contextmanager
        def open_tensors() -> Iterator[Tensors]:
            with base.open_tensors() as tensors:
                embedding, lm_head = _VOCAB_WEIGHTS
                if is_untied and embedding in tensors:
                    tensors = {lm_head: tensors[embedding]} | tensors
                yield tensors | self._merge_tensors(tensors, _VOCAB_WEIGHTS, config.tied)

        merged_config = replace(config, tied=config.tied and not is_untied, vocab_size=vocab_size)
        return replace(base, config=merged_config, open_tensors=open_tensors)

    def merge_into_model(self, model: Any) -> None:
        """Merge into a transformers model, in place."""
        from transformers.pytorch_utils import Conv1D

        embedding, lm_head = model.get_input_embeddings(), model.get_output_embeddings()
        module_names = {module: name for name, module in model.named_modules()}
        vocab_names = [_get_weight_name(module_names[module]) for module in (embedding, lm_head)]
        is_tied = embedding.weight is lm_head.weight
        if (vocab_size := self._get_vocab_size(vocab_names)) not in (None, len(embedding.weight)):
            if not is_tied and not self._replacements.keys() >= set(vocab_names):
                raise LoadError(f"The adapter {self.source} resizes only one of {' and '.join(vocab_names)}.")
            model.resize_token_embeddings(vocab_size, mean_resizing=False)

        tensors: Tensors = {}
        owners: dict[str, tuple[torch.nn.Module, str]] = {}
        for module_name, module in model.named_modules():
            for attribute, parameter in module.named_parameters(recurse=False):
                if name := get_canonical_name(f"{module_name}.{attribute}"):
                    is_float = parameter.is_floating_point() and parameter.itemsize > 1
                    dtype = FLOAT_DTYPES[0] if is_float else str(parameter.dtype)
                    tensors[name] = StoredTensor(tuple(parameter.shape), dtype, parameter.detach)
                    owners[name] = module, attribute
        transposed_names = {name for name, (module, _) in owners.items() if isinstance(module, Conv1D)}
        merged = self._merge_tensors(tensors, vocab_names, is_tied, transposed_names)
        tensors.clear()  # so that each original is freed once it is replaced
        while merged:
            name, tensor = merged.popitem()
            module, attribute = owners[name]
            values = tensor.read().to(getattr(module, attribute))
            setattr(module, attribute, torch.nn.Parameter(values, requires_grad=False))

    def _get_vocab_size(self, vocab_names: Collection[str]) -> int | None:
        """PEFT saves the whole embedding if training added tokens."""
        return next(
            (len(self._replacements[name]) for name in vocab_names if name in self._replacements), None
        )

    def _merge_tensors(
        self,
        base: Tensors,
        vocab_names: Collection[str],
        is_tied: bool,
        transposed_names: Collection[str] = (),
    ) -> Tensors:
        """The tensors that the adapter changes, checked against `base`. Each is merged when it is read."""
        replacements = dict(self._replacements)
        if is_tied:
            for name in self._base_layer_names.intersection(vocab_names):
                replacements = dict.fromkeys(vocab_names, replacements[name]) | replacements
        merged: Tensors = {}
        for name, tensor in replacements.items():
            base_shape = self._require_base_tensor(base, name).shape
            first_dimension = int(name in vocab_names)  # the vocabulary may be resized
            if tensor.shape[first_dimension:] != base_shape[first_dimension:]:
                raise self._make_shape_error(name, tuple(tensor.shape), base_shape)
            merged[name] = StoredTensor(tuple(tensor.shape), "F32", tensor.detach)
        for module_name, factors in self._factors.items():
            name, scaling = _get_weight_name(module_name), self._config.get_scaling(module_name)
            weight = merged.get(name) or self._require_base_tensor(base, name)
            is_transposed = name in transposed_names or "embedding_A" in factors
            a, b, magnitude = self._check_factors(module_name, factors, weight.shape, is_transposed)
            read = partial(_merge_weight, weight, a, b, scaling, magnitude, is_transposed)
            merged[name] = StoredTensor(weight.shape, "F32", read)
            if (lora_bias := factors.get("B.bias")) is not None:
                name = name.removesuffix("weight") + "bias"
                bias = merged.get(name) or self._require_base_tensor(base, name)
                if lora_bias.shape != bias.shape:
                    raise self._make_shape_error(name, tuple(lora_bias.shape), bias.shape)
                merged[name] = StoredTensor(bias.shape, "F32", partial(_merge_bias, bias, lora_bias, scaling))
        return merged

    def _check_factors(
        self, module_name: str, factors: dict[str, Tensor], shape: tuple[int, ...], is_transposed: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """A, B and DoRA's magnitude vector."""
        if len(shape) != 2:
            raise LoadError(f"LoRA on {module_name} is not implemented: its weight has shape {shape}.")
        out_features, in_features = shape[::-1] if is_transposed else shape
        rank, prefix = self._config.get_rank(module_name), "embedding_" * ("embedding_A" in factors)
        expected: dict[str, tuple[int, ...]] = {
            f"{prefix}A": (rank, in_features),
            f"{prefix}B": (out_features, rank),
        }
        if self._config.use_dora:
            expected["magnitude_vector"] = (out_features,)
        for part in expected.keys() ^ factors.keys() - {"B.bias"}:
            problem = "lacks" if part in expected else "has an unexpected tensor"
            raise LoadError(f"The adapter {self.source} {problem} {module_name}.lora_{part}.")
        for part, expected_shape in expected.items():
            if factors[part].shape != expected_shape:
                raise self._make_shape_error(
                    f"{module_name}.lora_{part}", tuple(factors[part].shape), expected_shape
                )
        return factors[f"{prefix}A"], factors[f"{prefix}B"], factors.get("magnitude_vector")

    def _require_base_tensor(self, base: Tensors, name: str) -> StoredTensor:
        if name not in base:
            raise LoadError(f"The adapter {self.source} modifies {name}, which its base model lacks.")
        if base[name].dtype not in FLOAT_DTYPES:
            raise LoadError(
                f"The adapter {self.source} modifies {name}, which its base model stores quantized, as "
                f"{base[name].dtype}. Set base_model_name_or_path to the unquantized model."
            )
        return base[name]

    def _make_shape_error(self, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> LoadError:
        return LoadError(
            f"The tensor {name} of the adapter {self.source} has shape {shape}, but its config and base "
            f"model imply {expected}."
        )


def _read_adapter_weights(source: hub.ResolvedSource) -> dict[str, Tensor]:
    files = hub.list_files(source)
    if ADAPTER_WEIGHTS not in files and "adapter_model.bin" in files:
        raise LoadError(
            f"{source} has only pickled weights, which can run code; convert them to safetensors."
        )
    try:
        return load_file(hub.fetch(source, ADAPTER_WEIGHTS))
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{ADAPTER_WEIGHTS} is truncated or is not a safetensors file ({error}).") from None


def _get_weight_name(module_name: str) -> str:
    return get_canonical_name(f"{module_name}.weight") or module_name


def _merge_weight(
    base: StoredTensor, a: Tensor, b: Tensor, scaling: float, magnitude: Tensor | None, is_transposed: bool
) -> Tensor:
    """In fp32, so that the sum is rounded only once, to the engine's dtype."""
    weight = base.read().to("cpu", torch.float32, copy=True)
    rows = weight.T if is_transposed else weight  # [out_features, in_features]
    rows.addmm_(b.float(), a.float(), alpha=scaling)
    if magnitude is not None:
        rows *= (magnitude.float() / torch.linalg.vector_norm(rows, dim=1))[:, None]
    return weight


def _merge_bias(base: StoredTensor, lora_bias: Tensor, scaling: float) -> Tensor:
    return base.read().to("cpu", torch.float32) + scaling * lora_bias.float()
