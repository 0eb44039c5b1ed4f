"""The operands of a gated DeltaNet layer, whose state per sequence has a fixed size.

A state update cannot be undone, but draft tokens are rejected after the forward pass. So a sequence's stored
state lags behind its computed tokens, and a ring buffer keeps the inputs of the tokens in between. The next
forward pass replays those that were accepted. A rollback is then only a smaller `RecurrentTask.position`.

Shapes: Hk key heads of size Dk, Hv value heads of size Dv, K the convolution's kernel size, and
C = 2 * Hk * Dk + Hv * Dv its channels: the queries, the keys and the values.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# The upper bound of `position + num_tokens - commit_position`, and so of `position - state_position`.
MAX_STATE_LAG = 40
L2_NORM_EPS = 1e-6


class RecurrentTask(NamedTuple):
    """One sequence's row of `ForwardBatch.recurrent_tasks`. A row of zeros is padding, and a no-op.

    state_position <= position, and state_position <= commit_position <= position + num_tokens.
    """

    num_tokens: int
    first_token: int  # its index in the batch
    position: int  # of that token
    slot: int  # in the RecurrentCache; no two tasks of a batch have the same
    state_position: int  # the slot's state covers this many tokens; if 0, the state is zero and is not read
    commit_position: int  # the slot's state must cover this many tokens afterwards


NUM_RECURRENT_TASK_FIELDS = len(RecurrentTask._fields)


@dataclass(frozen=True)
class DeltaNetShape:
    num_key_heads: int
    num_value_heads: int  # value head h uses the query and key of head h // (Hv / Hk)
    key_dim: int
    value_dim: int
    conv_kernel_size: int

    @property
    def num_conv_channels(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def ring_length(self) -> int:
        return MAX_STATE_LAG + self.conv_kernel_size - 1

    @property
    def ring_width(self) -> int:
        return self.num_conv_channels + 2 * self.num_value_heads


@dataclass
class DeltaNetWeights:
    """Contiguous fp32 tensors on the device."""

    conv: Tensor  # [K, C]; row K - 1 multiplies the current token
    decay_rate: Tensor  # [Hv], -exp(A_log)
    dt_bias: Tensor  # [Hv]
    norm: Tensor  # [Dv]
    eps: float


@dataclass
class RecurrentCache:
    """One layer's state, in contiguous tensors with the same layout on every backend. They may hold NaN."""

    states: Tensor  # fp32 [slots, Hv, Dk, Dv]
    # [slots, ring_length, ring_width], in `KernelBackend.recurrent_input_dtype`. Row `position % ring_length`
    # has that token's C channels before the convolution, and then its row of `beta_decay`.
    inputs: Tensor
