"""`plan_attention`: cuts a batch into work items on the GPU, once a step, for every layer to reuse."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastbackend.ops.invariance import is_batch_invariant
from fastbackend.ops.library import define_op, launch

# Rows of partial results that split requests may hold: four 128-row tiles for each SM of an H100.
_PARTIAL_ROWS = 4 * 132 * 128
# A request that shares a prefix needs a few rows for each head, so a large batch gets more, up to this many.
_MOST_PARTIAL_ROWS = 4 * _PARTIAL_ROWS


class Planned(NamedTuple):
    """What a plan was made for. An attention call must agree with all of it."""

    num_tokens: int
    num_requests: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    causal: bool
    window: int | None


@dataclass
class AttentionPlan:
    """Work items and scratch memory for `paged_attention`. Calls that share a plan must not run at the same time."""

    work: Tensor
    scratch: Tensor
    planned: Planned | None = None
    page_size: int | None = None  # of the block table that it was made with

    @classmethod
    def empty(
        cls, *, max_tokens: int, max_requests: int, num_heads: int, head_size: int, device: torch.device | str
    ) -> "AttentionPlan":
        """Room for any batch within these bounds, to pass as `plan_attention(out=...)`."""
        if num_heads < 1 or head_size < 1 or max_tokens < 0 or max_requests < 0:
            raise ValueError(
                f"num_heads ({num_heads}) and head_size ({head_size}) must be at least 1, "
                f"and the counts of tokens ({max_tokens}) and requests ({max_requests}) at least 0"
            )
        # Loose bounds that hold for every tile shape; the library checks them against the exact need.
        items = max_tokens * num_heads // 32 + (max_requests + 1) * (num_heads + 6) + 16384
        rows = min(max(_PARTIAL_ROWS, 3 * max_requests * num_heads), _MOST_PARTIAL_ROWS)
        return cls(
            work=torch.empty(32 * items, dtype=torch.int32, device=device),
            scratch=torch.empty(rows * (head_size + 1), dtype=torch.float32, device=device),
        )


def window_argument(window: int | None) -> int:
    """The library's spelling of `window`, where 0 is none."""
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1 or None, got {window}")
    return window or 0


def _plan(query_start: Tensor, *others: object) -> None:
    on_gpu = launch("plan_attention", query_start, *others, is_batch_invariant())
    if not on_gpu and (query_start[0] != 0 or (query_start.diff() < 0).any()):
        raise ValueError("query_start must start at 0 and never decrease")


_plan_op = define_op(
    "plan_attention(Tensor query_start, Tensor seq_lens, SymInt num_tokens, int num_heads, int num_kv_heads, "
    "int head_size, bool causal, int window, Tensor? block_table, int page_size, Tensor(a!) work, Tensor scratch) "
    "-> ()",
    _plan,
)


def plan_attention(
    query_start: Tensor,
    seq_lens: Tensor,
    *,
    num_tokens: int,
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    causal: bool = True,
    window: int | None = None,
    out: AttentionPlan | None = None,
    block_table: Tensor | None = None,
    page_size: int | None = None,
) -> AttentionPlan:
    """Plan `paged_attention` for `num_tokens` rows of q. The lengths are read on the GPU.

    `out` is rewritten in place, so a CUDA graph that captured it follows the new lengths.

    Given the `block_table` of the calls to come and their caches' `page_size`, the plan reads the pages that requests
    have in common once for all of them.
    """
    if (block_table is None) != (page_size is None):
        raise ValueError("block_table and page_size must be given together")
    requests = seq_lens.numel()
    if out is None:
        out = AttentionPlan.empty(
            max_tokens=num_tokens,
            max_requests=requests,
            num_heads=num_heads,
            head_size=head_size,
            device=seq_lens.device,
        )
    heads = num_heads, num_kv_heads, head_size
    mask = causal, window_argument(window)
    _plan_op(query_start, seq_lens, num_tokens, *heads, *mask, block_table, page_size or 0, out.work, out.scratch)
    out.planned, out.page_size = Planned(num_tokens, requests, *heads, causal, window), page_size
    return out
