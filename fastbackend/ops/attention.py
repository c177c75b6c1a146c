"""`paged_attention`, and `attention` for dense tensors."""

from typing import Any

import torch
from torch import Tensor

from fastbackend.ops import reference
from fastbackend.ops.invariance import is_batch_invariant
from fastbackend.ops.library import define_op, launch
from fastbackend.ops.plan import AttentionPlan, Mask, Planned, plan_attention, refuse_plan, window_argument
from fastbackend.ops.quantize import Quantized, cache_scale_arguments, scale_argument


def _paged_attention(*arguments: Any) -> None:
    if launch("paged_attention", *arguments, is_batch_invariant()):
        return
    *batch, causal, scale, window, softcap, sinks, k_scale, v_scale, _, work, _ = arguments[:-5]
    out, lse, out_scale, blocks, masked = arguments[-5:]
    result, total = reference.paged_attention(
        *batch, causal=causal, scale=scale, window=window or None, softcap=softcap, sinks=sinks, k_scale=k_scale,
        v_scale=v_scale, sights=work[: 4 * len(out)].view(-1, 4) if masked else None,
    )  # fmt: skip
    if blocks is not None:
        result, scales = reference.quantize(result.flatten(1), block=True)
        blocks.copy_(scales.T)
    out.copy_(result.view(out.shape) if out_scale is None else reference.to_e4m3(result, out_scale.view(())))
    if lse is not None:
        lse.copy_(total)


_paged_attention_op = define_op(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor query_start, "
    "Tensor seq_lens, bool causal, float? scale, int window, float? softcap, Tensor? sinks, Tensor? k_scale, "
    "Tensor? v_scale, int? max_query_len, Tensor(a!) work, Tensor(b!) scratch, Tensor(c!) out, Tensor(d!)? lse, "
    "Tensor? out_scale, Tensor(e!)? block_scales, bool masked) -> ()",
    _paged_attention,
)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    plan: AttentionPlan | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    max_query_len: int | None = None,
    out_scale: Tensor | float | None = None,
    out_block: bool | Tensor = False,
    mask: Mask | None = None,
) -> Any:
    """Attention of `q` [tokens, heads, D] over caches [pages, page_size, kv_heads, D].

    Request r owns rows `query_start[r]:query_start[r + 1]` and `seq_lens[r]` keys, which lie in the pages
    `block_table[r]`. Its last query sits on its last key. `max_query_len` is a hint that only chooses the tile shape.
    The values of e4m3 caches stand for themselves times `k_scale` and `v_scale`. With `out_scale` the output is
    e4m3, as `quantize` would make it with that scale. With `out_block` it is the `Quantized` that `quantize` would make
    in blocks of a token's heads; a tensor given as `out_block` receives the scales. A `plan` carries its own
    `mask`.
    Returns the output, or with `return_lse` the output and the log-sum-exp [tokens, heads].
    """
    if q.dim() != 3 or k_cache.dim() != 4:
        raise ValueError(f"q must have 3 dimensions and k_cache 4, got {q.dim()} and {k_cache.dim()}")
    tokens, heads, head_size = shape = q.shape
    kv_heads = k_cache.shape[2]
    if plan is None:
        plan = plan_attention(
            query_start,
            seq_lens,
            num_tokens=tokens,
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=head_size,
            causal=causal,
            window=window,
            mask=mask,
        )
    elif mask is not None:
        raise ValueError("mask must be None if a plan is given: pass it to plan_attention")
    elif plan.planned != (needed := Planned(tokens, seq_lens.numel(), heads, kv_heads, head_size, causal, window)):
        refuse_plan(plan.planned, needed)
    elif plan.page_size not in (None, k_cache.shape[1]):
        raise ValueError(f"plan was made for page_size={plan.page_size}, but this call has {k_cache.shape[1]}")
    blocks = None
    if isinstance(out_block, Tensor):
        blocks = out_block.t()
    elif out_block:
        blocks = q.new_empty((heads * head_size // reference.SCALE_BLOCK, tokens), dtype=torch.float32)
    if out is None:
        out = q.new_empty(*shape, dtype=None if out_scale is None and blocks is None else torch.float8_e4m3fn)
    lse = q.new_empty((tokens, heads), dtype=torch.float32) if return_lse else None
    _paged_attention_op(
        q, k_cache, v_cache, block_table, query_start, seq_lens, causal, scale, window_argument(window), softcap, sinks,
        *cache_scale_arguments(k_scale, v_scale, q), max_query_len, plan.work, plan.scratch, out, lse,
        scale_argument(out_scale, q, "out_scale"), blocks, plan.masked,
    )  # fmt: skip
    result = out if blocks is None else Quantized(out, blocks.T)
    return (result, lse) if return_lse else result


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of `q` [batch, tokens, heads, D] over `k` and `v` [batch, keys, kv_heads, D].

    The options are those of `paged_attention`: each sequence is run as a request with a single page.
    """
    if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or q.shape[0] != k.shape[0]:
        raise ValueError(
            "q must be [batch, tokens, heads, D], and k and v both [batch, keys, kv_heads, D], "
            f"got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    batch, tokens = q.shape[:2]
    index = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    result = paged_attention(
        q.flatten(0, 1), k, v, index[:-1, None], index * tokens, index.new_full((batch,), k.shape[1]), causal=causal,
        scale=scale, window=window, softcap=softcap, sinks=sinks, k_scale=k_scale, v_scale=v_scale,
        return_lse=return_lse, max_query_len=tokens,
    )  # fmt: skip
    if return_lse:
        return tuple(part.unflatten(0, (batch, tokens)) for part in result)
    return result.view(q.shape)
