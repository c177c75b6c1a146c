"""Compiles, before the first request, the Triton kernels that our page size turns on.

With its own page size of 1, SGLang hands out cache slots by slicing a tensor. With ours it launches two kernels, which
up to 0.5.23 are compiled anew for each power of two of the batch size, and each time stall the scheduler.
"""

from typing import Any

import torch
from torch import Tensor


def warm_up_allocator(allocator: Any, slots: Tensor) -> None:
    """Grow made-up requests from one token to two. That takes no page, so the allocator stays as it is.

    `slots` is SGLang's `req_to_token`. Types and strides pick the variant, so they are the scheduler's.
    """
    requests = slots.shape[0]
    for power in range((requests - 1).bit_length() + 1):
        before = torch.ones(min(2**power, requests), dtype=torch.int64)
        after, last_slots = before + 1, torch.arange(len(before), device=slots.device) * allocator.page_size
        lengths = after.to(slots.device), after
        taken = allocator.alloc_extend(before.to(slots.device), before, *lengths, last_slots, len(before))
        allocator.alloc_decode(*lengths, last_slots.to(slots.dtype))
        if getattr(allocator, "supports_fused_decode_write", False):
            table = slots.new_zeros(1, slots.shape[1]), torch.zeros_like(last_slots)
            allocator.alloc_decode(*lengths, None, req_to_token_write=table)
        # Freeing pages begins so, and CUDA loads these kernels on first use.
        torch.unique(taken // allocator.page_size)
