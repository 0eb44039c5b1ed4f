"""Loading a checkpoint into a backend: a thread reads, fuses, packs and frees one matrix at a time."""

import ctypes
import sys
from contextlib import suppress
from functools import partial
from itertools import batched
from math import prod

import torch
from tqdm.std import TqdmDefaultWriteLock, tqdm

from toolkit.models.checkpoint import Checkpoint
from toolkit.models.expert_loader import read_experts
from toolkit.models.formats import MISTRAL, permute_rotary_rows
from toolkit.models.layers import (
    CausalLM,
    Embedding,
    Experts,
    Linear,
    Parameter,
    Projection,
    RMSNorm,
    RotaryEmbedding,
    Scalar,
)
from toolkit.models.layers.module import ModelWeights, Module
from toolkit.models.model import Model
from toolkit.models.parallel import divide_openmp_threads, map_in_threads
from toolkit.models.registry import build_architecture
from toolkit.models.rope import build_rope
from toolkit.models.tensors import check_tensors, resolve_layout
from toolkit.models.weight_reader import WeightReader, fuse_weights, transform_rows
from toolkit_kernels.interface import KernelBackend, Weight
from toolkit_kernels.reference.operations import dequantize

# A trim after each layer would double the load time, since the next layer faults that memory in again.
NUM_HEAP_TRIMS = 4
PROGRESS_DELAY_SECONDS = 10  # before the progress bar appears, if stderr is not a terminal


class _ProgressBar(tqdm):
    """Takes only tqdm's thread lock. Its multiprocessing lock would start a resource tracker process."""


_ProgressBar.set_lock(TqdmDefaultWriteLock.th_lock)


def load_model[A, W, C, B](
    checkpoint: Checkpoint, kernels: KernelBackend[A, W, C, B], max_positions: int, progress: bool = True
) -> Model[A, W, C, B]:
    """Read a checkpoint's weights, and build RoPE tables of `max_positions` rows.

    >>> from toolkit.models.synthetic import SMALL, random_checkpoint
    >>> from toolkit_kernels.reference import TorchKernels
    >>> model = load_model(random_checkpoint("Qwen3-8B", **SMALL), TorchKernels(torch.float32), 64)
    >>> [len(caches) for caches in model.allocate_kv_caches([2])]
    [2]
    """
    with checkpoint.open_tensors() as tensors:
        config = resolve_layout(tensors, checkpoint.config)
        architecture = build_architecture(config)
        check_tensors(tensors, config)
        with _ProgressBar(
            desc="Loading weights",
            total=sum(prod(tensor.shape) for tensor in tensors.values()),
            unit=" parameters",
            unit_scale=True,
            leave=False,
            disable=not progress,
            delay=0 if sys.stderr.isatty() else PROGRESS_DELAY_SECONDS,
        ) as bar:
            reader = WeightReader(tensors, config.use_input_scales, bar.update)
            weights = _WeightLoader(checkpoint, reader, kernels).load_weights(architecture)
    for rotary in set(architecture.find_modules(RotaryEmbedding)):
        weights.ropes[rotary] = build_rope(
            rotary.settings, rotary.query_scaling, rotary.head_dim, max_positions, kernels.device
        )
    return Model(config, architecture, kernels, weights)


class _WeightLoader[A, W, C, B]:
    def __init__(
        self, checkpoint: Checkpoint, reader: WeightReader, kernels: KernelBackend[A, W, C, B]
    ) -> None:
        self._tie_word_embeddings = checkpoint.config.tied
        self._interleaved_rope = checkpoint.format == MISTRAL.name
        self._reader = reader
        self._kernels = kernels

    def load_weights(self, architecture: CausalLM) -> ModelWeights[W]:
        weights, reader, kernels = ModelWeights[W](), self._reader, self._kernels
        # The largest tensors go first, one at a time, so that their copies fit into memory that is free.
        with divide_openmp_threads(kernels.num_packing_threads):
            weights.packed |= self._load_embeddings(architecture)
        linears = [linear for linear in architecture.find_modules(Linear) if linear not in weights.packed]
        for group in batched(linears, -(-len(linears) // NUM_HEAP_TRIMS)):
            packed = map_in_threads(self._load_linear, group, kernels.num_packing_threads)
            weights.packed.update(zip(group, packed, strict=True))
            _trim_heap()
        for experts in architecture.find_modules(Experts):
            weights.experts[experts] = kernels.pack_experts(read_experts(experts, reader))
            _trim_heap()
        for norm in architecture.find_modules(RMSNorm):
            weight = reader.read(f"{norm.name}.weight").to(kernels.device, torch.float32)
            weights.norms[norm] = weight + 1 if norm.is_zero_centered else weight
        for parameter in architecture.find_modules(Parameter):
            values = reader.read(parameter.name).to(kernels.device, torch.float32)
            weights.parameters[parameter] = (
                parameter.convert(values) if parameter.convert else values
            ).contiguous()
        for scalar in architecture.find_modules(Scalar):
            weights.scalars[scalar] = reader.read(scalar.name).item()
        return weights

    def _load_embeddings(self, architecture: CausalLM) -> dict[Module, W]:
        embedding, lm_head = architecture.embed_tokens, architecture.lm_head
        packed: dict[Module, W] = {
            table: self._kernels.pack_weight(Weight(dequantize(self._reader.read_weight(table.name))))
            for table in architecture.find_modules(Embedding)
            if table is not embedding
        }
        packed[embedding], packed[lm_head] = self._load_vocab(embedding.name, lm_head.name)
        return packed

    def _load_vocab(self, embedding_name: str, lm_head_name: str) -> tuple[W, W]:
        """The embedding and the LM head. As in transformers, stored weights override tie_word_embeddings."""
        table = dequantize(self._reader.read_weight(embedding_name))
        embedding = self._kernels.pack_weight(Weight(table))
        if f"{lm_head_name}.weight" not in self._reader.tensors:
            return embedding, embedding
        lm_head = dequantize(self._reader.read_weight(lm_head_name))
        if self._tie_word_embeddings and torch.equal(table, lm_head):
            return embedding, embedding
        del table
        return embedding, self._kernels.pack_weight(Weight(lm_head))

    def _load_linear(self, linear: Linear) -> W:
        return self._kernels.pack_weight(fuse_weights(list(map(self._read_projection, linear.projections))))

    def _read_projection(self, projection: Projection) -> Weight:
        weight = self._reader.read_weight(projection.name)
        if self._interleaved_rope and projection.rotary_dim is not None:
            return transform_rows(weight, partial(permute_rotary_rows, head_dim=projection.rotary_dim))
        if projection.interleave is not None:
            index, size = projection.interleave
            return transform_rows(
                weight, lambda rows: rows.unflatten(0, (-1, 2, size))[:, index].flatten(0, 1)
            )
        return weight


def _trim_heap() -> None:
    """glibc would retain the temporary copies' memory: a third of the size of a small model's weights."""
    with suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
