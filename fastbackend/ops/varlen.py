"""`varlen_attention`: sequences that lie one after another, with no cache, as in encoders."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbackend.ops import reference
from fastbackend.ops.invariance import is_batch_invariant
from fastbackend.ops.library import define_op, launch
from fastbackend.ops.plan import AttentionPlan, plan_attention, refuse_plan, window_argument

# The kernel looks up the row of every key whose position is a multiple of this.
_STEP = 64


class VarlenPlan(NamedTuple):
    """For the layers of one forward pass. Calls that share a plan must not run at the same time."""

    items: AttentionPlan
    seq_start: Tensor
    seq_lens: Tensor
    rows: Tensor
    max_len: int


def _varlen_attention(*arguments: Any) -> None:
    if launch("varlen_attention", *arguments, is_batch_invariant()):
        return
    q, k, v, _, seq_start, seq_lens, causal, scale, window, softcap, sinks, max_len, _, _, out = arguments
    if (seq_lens > max_len).any():
        raise ValueError(f"max_len must be at least the longest sequence, {seq_lens.max()}, got {max_len}")
    rows = seq_start[:-1, None] + torch.arange(max_len)
    result, _ = reference.paged_attention(
        q, k[:, None], v[:, None], rows, seq_start, seq_lens, causal=causal, scale=scale, window=window or None,
        softcap=softcap, sinks=sinks,
    )  # fmt: skip
    out.copy_(result)


_varlen_attention_op = define_op(
    "varlen_attention(Tensor q, Tensor k, Tensor v, Tensor rows, Tensor seq_start, Tensor seq_lens, bool causal, "
    "float? scale, int window, float? softcap, Tensor? sinks, SymInt max_len, Tensor(a!) work, Tensor(b!) scratch, "
    "Tensor(c!) out) -> ()",
    _varlen_attention,
)


def plan_varlen_attention(
    seq_start: Tensor,
    *,
    num_tokens: int,
    max_len: int,
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    causal: bool = False,
    window: int | None = None,
    out: AttentionPlan | None = None,
) -> VarlenPlan:
    """Sequence s owns rows `seq_start[s]:seq_start[s + 1]`, and at most `max_len` of them.

    `out` is memory for the work items, from `AttentionPlan.empty`.
    """
    if seq_start.dim() != 1 or seq_start.numel() == 0 or seq_start.dtype != torch.int32:
        raise ValueError(f"seq_start must be int32 [sequences + 1], got {seq_start.dtype} {list(seq_start.shape)}")
    if max_len < 0:
        raise ValueError(f"max_len must be at least 0, got {max_len}")
    max_len = min(max_len, num_tokens)
    seq_start = seq_start.contiguous()
    seq_lens = seq_start.diff()
    items = plan_attention(
        seq_start, seq_lens, num_tokens=num_tokens, num_heads=num_heads, num_kv_heads=num_kv_heads,
        head_size=head_size, causal=causal, window=window, out=out,
    )  # fmt: skip
    rows = seq_start[:-1, None] + torch.arange(0, max_len, _STEP, dtype=torch.int32, device=seq_start.device)
    return VarlenPlan(items, seq_start, seq_lens, rows, max_len)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: VarlenPlan,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Attention of `q` [tokens, heads, D] over `k` and `v` [tokens, kv_heads, D], within each sequence of the plan."""
    if q.dim() != 3 or k.dim() != 3:
        raise ValueError(f"q and k must have 3 dimensions, got {q.dim()} and {k.dim()}")
    tokens, heads, head_size = q.shape
    planned = plan.items.planned
    assert planned is not None
    needed = planned._replace(num_tokens=tokens, num_heads=heads, num_kv_heads=k.shape[1], head_size=head_size)
    if planned != needed:
        refuse_plan(planned, needed)
    if out is None:
        out = q.new_empty(tokens, heads, head_size)
    _varlen_attention_op(
        q, k, v, plan.rows, plan.seq_start, plan.seq_lens, planned.causal, scale, window_argument(planned.window),
        softcap, sinks, plan.max_len, plan.items.work, plan.items.scratch, out,
    )  # fmt: skip
    return out
