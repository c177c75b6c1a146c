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


class Mask(NamedTuple):
    """What may change the keys that a causal query sees, beside a window. `ranges` and `tree` exclude each other."""

    chunk: int | None = None
    """A query sees no key before the last multiple of this."""
    ranges: Tensor | None = None
    """int32 [requests, ranges, 2]: a query whose position is in [begin, end) also sees ahead to that end."""
    tree: Tensor | None = None
    """int64 [tokens]: bit j says that a query sees its request's query j. Queries past the 64th are causal."""


@dataclass
class AttentionPlan:
    """Work items and scratch memory for `paged_attention`. Calls that share a plan must not run at the same time."""

    work: Tensor
    scratch: Tensor
    planned: Planned | None = None
    page_size: int | None = None  # of the block table that it was made with
    masked: bool = False  # with a `Mask`, which takes another kernel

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
        items += max_tokens // 4  # what each token sees under a mask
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


def refuse_plan(planned: Planned | None, needed: Planned) -> None:
    if planned is None:
        raise ValueError("plan is empty: pass it to plan_attention(out=...) first")
    pairs = zip(Planned._fields, planned, needed, strict=True)
    differences = [f"{name}={made}, but this call has {wanted}" for name, made, wanted in pairs if made != wanted]
    raise ValueError(f"plan was made for {'; '.join(differences)}")


def _plan(query_start: Tensor, *others: object) -> None:
    on_gpu = launch("plan_attention", query_start, *others, is_batch_invariant())
    if not on_gpu and (query_start[0] != 0 or (query_start.diff() < 0).any()):
        raise ValueError("query_start must start at 0 and never decrease")


_plan_op = define_op(
    "plan_attention(Tensor query_start, Tensor seq_lens, SymInt num_tokens, int num_heads, int num_kv_heads, "
    "int head_size, bool causal, int window, int? chunk, Tensor? ranges, Tensor? tree, Tensor? block_table, "
    "int page_size, Tensor(a!) work, Tensor scratch) -> ()",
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
    mask: Mask | None = None,
) -> AttentionPlan:
    """Plan `paged_attention` for `num_tokens` rows of q. The lengths are read on the GPU.

    `out` is rewritten in place, so a CUDA graph that captured it follows the new lengths.

    Given the `block_table` of the calls to come and their caches' `page_size`, the plan reads the pages that requests
    have in common once for all of them.

    The plan carries the `mask`, whose tensors are read now. A graph follows a plan only while it stays masked, or not.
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
    chunk, ranges, tree = mask or (None, None, None)
    _plan_op(
        query_start, seq_lens, num_tokens, *heads, causal, window_argument(window), chunk, ranges, tree, block_table,
        page_size or 0, out.work, out.scratch,
    )  # fmt: skip
    out.planned, out.page_size = Planned(num_tokens, requests, *heads, causal, window), page_size
    out.masked = not (chunk is None and ranges is None and tree is None)
    return out
