"""The attention plans that a model's layers share in a step."""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fastbackend import AttentionPlan, Mask, VarlenPlan, plan_attention, plan_varlen_attention


class LayerShape(NamedTuple):
    """Layers that agree on these can share a plan."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    window: int | None
    chunk: int | None = None


Plans = dict[LayerShape, AttentionPlan]

# Attention layers run one after another, so all plans can use one scratch buffer. It is allocated after the engine has
# divided the GPU's memory, and a model with sliding windows can have many plans.
_scratch: WeakValueDictionary[tuple[torch.device, int], Tensor] = WeakValueDictionary()


def empty_plans(shapes: Iterable[LayerShape], max_tokens: int, max_requests: int, device: torch.device | str) -> Plans:
    plans = {}
    for shape in set(shapes):
        plan = plans[shape] = AttentionPlan.empty(
            max_tokens=max_tokens,
            max_requests=max_requests,
            num_heads=shape.num_heads,
            head_size=shape.head_size,
            device=device,
        )
        plan.scratch = _scratch.setdefault((plan.scratch.device, plan.scratch.numel()), plan.scratch)
    return plans


def plan_step(
    plans: Plans,
    query_start: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    page_size: int,
    num_tokens: int,
    causal: bool = True,
    ranges: Tensor | None = None,
    tree: Tensor | None = None,
) -> None:
    for (heads, kv_heads, head_size, window, chunk), plan in plans.items():
        plan_attention(
            query_start, seq_lens, num_tokens=num_tokens, num_heads=heads, num_kv_heads=kv_heads, head_size=head_size,
            causal=causal, window=window, out=plan, block_table=block_table, page_size=page_size,
            mask=Mask(chunk, ranges, tree),
        )  # fmt: skip


def encoder_plans(
    shapes: Iterable[LayerShape], seq_start: Tensor, num_tokens: int, max_len: int
) -> dict[LayerShape, VarlenPlan]:
    """New in each step, so not for a CUDA graph."""
    return {
        shape: plan_varlen_attention(
            seq_start, num_tokens=num_tokens, max_len=max_len, num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads, head_size=shape.head_size, window=shape.window,
        )
        for shape in set(shapes)
    }  # fmt: skip
