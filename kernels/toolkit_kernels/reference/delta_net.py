"""Gated DeltaNet in PyTorch: one sequence at a time, or with static shapes for a CUDA graph."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit_kernels.recurrent import (
    L2_NORM_EPS,
    MAX_STATE_LAG,
    DeltaNetShape,
    DeltaNetWeights,
    RecurrentCache,
    RecurrentTask,
)


def gated_delta_net(
    qkvz: Tensor,
    beta_decay: Tensor,
    tasks: Tensor,
    shape: DeltaNetShape,
    weights: DeltaNetWeights,
    cache: RecurrentCache,
    use_static_shapes: bool = False,
) -> Tensor:
    """[T, C + Hv * Dv] and [T, 2 * Hv] to [T, Hv * Dv]. `tasks` has a RecurrentTask in each row."""
    num_tokens, num_channels = len(qkvz), shape.num_conv_channels
    inputs = torch.cat([qkvz[:, :num_channels], beta_decay], dim=1).to(cache.inputs.dtype)
    # The additional row receives the results of replayed tokens and of padding.
    output = qkvz.new_zeros(num_tokens + 1, shape.num_value_heads, shape.value_dim, dtype=torch.float32)
    if use_static_shapes:
        # A graph cannot drop padding tasks, so they repeat the first task.
        tasks = tasks[torch.arange(len(tasks), device=tasks.device) * (tasks[:, 0] > 0)]
        _run_tasks(tasks, MAX_STATE_LAG + num_tokens, inputs, shape, weights, cache, output)
    else:
        for index, task in enumerate(map(RecurrentTask._make, tasks.tolist())):
            num_steps = task.position + task.num_tokens - task.state_position
            _run_tasks(tasks[index : index + 1], num_steps, inputs, shape, weights, cache, output)
    normalized = F.rms_norm(output[:num_tokens], weights.norm.shape, weights.norm, weights.eps)
    return (normalized.flatten(1) * F.silu(qkvz[:, num_channels:].float())).to(qkvz.dtype)


def _run_tasks(
    tasks: Tensor,
    num_steps: int,
    inputs: Tensor,
    shape: DeltaNetShape,
    weights: DeltaNetWeights,
    cache: RecurrentCache,
    output: Tensor,
) -> None:
    """Advance all the tasks in lockstep, by `num_steps` tokens from their state positions."""
    counts, first_tokens, starts, slots, state_positions, commit_positions = tasks.long()[:, :, None].unbind(
        1
    )
    ends, ring_length = starts + counts, shape.ring_length

    def read_inputs(positions: Tensor) -> Tensor:
        from_batch = inputs[(first_tokens + positions - starts).clamp(0, len(inputs) - 1)]
        from_ring = cache.inputs[slots, positions % ring_length]
        rows = torch.where((positions >= starts)[..., None], from_batch, from_ring)
        return rows.masked_fill((positions < 0)[..., None], 0)

    num_history = shape.conv_kernel_size - 1
    positions = state_positions + torch.arange(-num_history, num_steps, device=inputs.device)
    queries, keys, values, betas, decays = _prepare_steps(read_inputs(positions).float(), shape, weights)
    positions = positions[:, num_history:]
    is_in_batch = (positions >= starts) & (positions < ends)
    output_rows = torch.where(is_in_batch, first_tokens + positions - starts, len(inputs))

    state = committed = cache.states[slots[:, 0]].masked_fill((state_positions == 0)[..., None, None], 0)
    for step in range(num_steps):
        key, state = keys[:, step], state * decays[:, step, :, None, None]
        delta = (values[:, step] - (key[:, :, None] @ state)[:, :, 0]) * betas[:, step, :, None]
        state = torch.addcmul(state, key[..., None], delta[:, :, None])
        output[output_rows[:, step]] = (queries[:, step, :, None] @ state)[:, :, 0]
        is_committed = positions[:, step, None] < commit_positions
        committed = torch.where(is_committed[..., None, None], state, committed)
    cache.states[slots[:, 0]] = committed
    last_positions = ends + torch.arange(-ring_length, 0, device=inputs.device)
    cache.inputs[slots, last_positions % ring_length] = read_inputs(last_positions)


def _prepare_steps(rows: Tensor, shape: DeltaNetShape, weights: DeltaNetWeights) -> tuple[Tensor, ...]:
    """From [S, K - 1 + steps, ring_width] to queries, keys, values, betas and decays: [S, steps, Hv, ...]."""
    kernel_size, num_channels = shape.conv_kernel_size, shape.num_conv_channels
    mixed = F.silu((rows[..., :num_channels].unfold(1, kernel_size, 1) * weights.conv.T).sum(-1))
    num_key_channels = 2 * shape.num_key_heads * shape.key_dim
    heads = mixed[..., :num_key_channels].unflatten(2, (-1, shape.key_dim))
    heads = heads * (heads.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()
    queries, keys = heads.repeat_interleave(shape.num_value_heads // shape.num_key_heads, 2).chunk(2, dim=2)
    values = mixed[..., num_key_channels:].unflatten(2, (-1, shape.value_dim))
    beta_logits, time_steps = rows[:, kernel_size - 1 :, num_channels:].chunk(2, dim=2)
    decays = (weights.decay_rate * F.softplus(time_steps + weights.dt_bias)).exp()
    return queries * shape.key_dim**-0.5, keys, values, beta_logits.sigmoid(), decays
