"""The attention kernels that come with vLLM, each called as an engine calls it for the case's mask."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fastbackend.bench.batch import AttentionCase, Batch
from fastbackend.bench.measure import Contender

_GRAPH_SPLITS = 32  # FA3's bound under vLLM's full CUDA graphs; 0 leaves the choice to the kernel


def _flash_attention() -> Any:
    from vllm import vllm_flash_attn

    return vllm_flash_attn


def _window(case: AttentionCase) -> tuple[int, int]:
    window = case.pattern.window
    return (-1, -1) if window is None else (window - 1, window - 1 if case.pattern.encoder else 0)


def _varlen(batch: Batch, version: int) -> Callable[..., Any]:
    case = batch.case
    if case.pattern.span:
        raise ValueError("has no ranges, for which vLLM runs triton")
    return partial(
        _flash_attention().flash_attn_varlen_func, batch.q.to(batch.caches.dtype), fa_version=version,
        softcap=case.softcap or 0.0, window_size=list(_window(case)), s_aux=batch.sinks,
    )  # fmt: skip


def fa3(batch: Batch) -> Contender:
    pattern = batch.case.pattern
    return _encoder(batch) if pattern.encoder else _tree(batch) if pattern.branches else _paged(batch, 3)


def takes_fa4(case: AttentionCase) -> bool:
    """Releases that have this list of head sizes prefer FA4 for an FP8 cache."""
    if not case.fp8 or case.softcap or case.pattern.branches:
        return False
    try:
        from vllm.v1.attention.backends import fa_utils
    except ImportError:
        return False
    return case.head_size in getattr(fa_utils, "FA4_SM90_FP8_HEAD_SIZES", ())


def fa4(batch: Batch) -> Contender:
    if not takes_fa4(batch.case):
        raise ValueError("is measured only where vLLM would run it, on an FP8 cache")
    return _paged(batch, 4)


def _tolerance(case: AttentionCase) -> float:
    """With an e4m3 cache, FlashAttention rounds the softmax weights to e4m3 too."""
    return case.tolerance + 0.17 * case.fp8


def _requests(batch: Batch) -> Any:
    """The batch as vLLM describes it to a backend."""
    return SimpleNamespace(
        query_start_loc=batch.query_start, query_start_loc_cpu=batch.query_start.cpu(), seq_lens=batch.seq_lens,
        seq_lens_cpu=batch.seq_lens.cpu(), seq_lens_cpu_upper_bound=None, block_table_tensor=batch.block_table,
        max_query_len=max(batch.case.queries), max_seq_len=max(batch.case.keys), num_actual_tokens=len(batch.q),
        slot_mapping=None,
    )  # fmt: skip


def _paged(batch: Batch, version: int) -> Contender:
    case, out, attend = batch.case, torch.empty_like(batch.q), _varlen(batch, version)
    step, cut = _requests(batch), None
    if case.pattern.chunk:  # vLLM makes a request of each chunk, on the host, and so runs no full graphs.
        from vllm.v1.attention.backends.utils import make_local_attention_virtual_batches

        cut = partial(make_local_attention_virtual_batches, case.pattern.chunk, step, batch.page_size)
        step, _ = cut()
    shared = {
        "max_seqlen_q": int(step.max_query_len),
        "max_seqlen_k": step.max_seq_len,
        "cu_seqlens_q": step.query_start_loc,
        "causal": True,
        "num_splits": _GRAPH_SPLITS if case.is_decode and version == 3 and not cut else 0,
    }

    def plan(_: int) -> Any:
        return _flash_attention().get_scheduler_metadata(
            batch_size=len(step.seq_lens), num_heads_q=case.heads, num_heads_kv=case.kv_heads, headdim=case.head_size,
            cache_seqlens=step.seq_lens, qkv_dtype=batch.caches.dtype, page_size=batch.page_size,
            window_size=_window(case), **shared,
        )  # fmt: skip

    metadata = plan(0) if version == 3 else None

    def call(index: int) -> Tensor:
        attend(
            batch.k_caches[index], batch.v_caches[index], seqused_k=step.seq_lens, block_table=step.block_table_tensor,
            out=out, scheduler_metadata=metadata, **shared,
        )  # fmt: skip
        return out

    host_plan = None if cut is None else lambda _: cut()
    return Contender(call, plan if version == 3 else None, host_plan, _tolerance(case))


def _encoder(batch: Batch) -> Contender:
    out, attend, longest = torch.empty_like(batch.q), _varlen(batch, 3), max(batch.case.keys)
    inputs = [batch.keys_and_values(index) for index in range(batch.count)]

    def call(index: int) -> Tensor:
        attend(
            *inputs[index], cu_seqlens_q=batch.query_start, cu_seqlens_k=batch.query_start, max_seqlen_q=longest,
            max_seqlen_k=longest, causal=False, out=out,
        )  # fmt: skip
        return out

    return Contender(call)


def _merge() -> Any:
    from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

    return merge_attn_states


def _tree(batch: Batch) -> Contender:
    """SGLang's way: one pass over the prefixes, one in which each query is a request of its ancestors, and a merge."""
    case, device = batch.case, batch.q.device
    if case.pattern.window or case.pattern.chunk or case.sinks:
        raise ValueError("is measured on trees only with no window, chunk or sinks")
    out, attend, merge, longest = torch.empty_like(batch.q), _varlen(batch, 3), _merge(), max(case.queries)
    prefixes = batch.seq_lens - batch.query_start.diff()
    ancestors = case.pattern.ancestors(longest)
    paths = ancestors.logical_not().byte().argsort(dim=1, stable=True)  # Each query's ancestors come first.
    tables = []
    for pages, new, total in zip(batch.block_table.cpu(), case.queries, case.keys, strict=True):
        keys = total - new + paths[:new].clamp(max=new - 1)
        tables.append(pages[keys // batch.page_size] * batch.page_size + keys % batch.page_size)
    slots = torch.cat(tables).to(device, torch.int32)
    depths = torch.cat([ancestors[:new].sum(1) for new in case.queries]).to(device, torch.int32)
    singly = torch.arange(len(batch.q) + 1, dtype=torch.int32, device=device)
    by_slot = [[rows.unsqueeze(1) for rows in batch.keys_and_values(index)] for index in range(batch.count)]

    def call(index: int) -> Tensor:
        before = attend(
            batch.k_caches[index], batch.v_caches[index], cu_seqlens_q=batch.query_start, max_seqlen_q=longest,
            seqused_k=prefixes, max_seqlen_k=max(case.keys), block_table=batch.block_table, return_softmax_lse=True,
        )  # fmt: skip
        within = attend(
            *by_slot[index], cu_seqlens_q=singly, max_seqlen_q=1, seqused_k=depths, max_seqlen_k=longest,
            block_table=slots, return_softmax_lse=True,
        )  # fmt: skip
        merge(out, *before, *within)
        return out

    return Contender(call, tolerance=_tolerance(case))


def triton(batch: Batch) -> Contender:
    case, out, ranges = batch.case, torch.empty_like(batch.q), batch.ranges()
    if ranges is None or case.fp8 or case.pattern.chunk:
        raise ValueError("is measured only with ranges, on a bf16 cache and with no chunks")
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    ranges[..., 1].sub_(1).clamp_(min=0)  # vLLM's include their end.
    clamps = (case.pattern.span or 0) > (case.pattern.window or max(case.keys))  # as for Gemma 4, but not Gemma 3

    def call(index: int) -> Tensor:
        unified_attention(
            q=batch.q, k=batch.k_caches[index], v=batch.v_caches[index], out=out, cu_seqlens_q=batch.query_start,
            max_seqlen_q=max(case.queries), seqused_k=batch.seq_lens, max_seqlen_k=max(case.keys),
            softmax_scale=case.head_size**-0.5, causal=True, window_size=_window(case), block_table=batch.block_table,
            softcap=case.softcap or 0, q_descale=None, k_descale=None, v_descale=None, sinks=batch.sinks,
            mm_prefix_range=ranges, mm_prefix_clamp_sliding_window=clamps,
        )  # fmt: skip
        return out

    return Contender(call)
