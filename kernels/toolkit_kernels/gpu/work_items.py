"""Maps a fixed grid to work whose sizes are known only on the device, as a CUDA graph needs."""

import triton
import triton.language as tl


@triton.jit
def find_work_item(item_counts: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The group of item `index`, and its index in that group. Past the end, the group is len(item_counts)."""
    is_earlier = tl.cumsum(item_counts, 0) <= index
    return tl.sum(is_earlier.to(tl.int32)), index - tl.sum(tl.where(is_earlier, item_counts, 0))
