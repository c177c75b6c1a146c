"""Other libraries' attention, each called as a serving engine would call it."""

from collections.abc import Callable
from importlib.util import find_spec
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastbackend.bench.batch import PAGE_SIZE, Batch
from fastbackend.bench.measure import TOLERANCE, Contender


def fa3(batch: Batch) -> Contender:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    case, out = batch.case, torch.empty_like(batch.q)
    q = batch.q.to(batch.caches.dtype)
    shared = {
        "max_seqlen_q": max(case.queries),
        "max_seqlen_k": max(case.keys),
        "cu_seqlens_q": batch.query_start,
        "causal": True,
        # vLLM's bound under CUDA graphs; 0 leaves the choice to FA3.
        "num_splits": 32 if case.is_decode else 0,
    }

    def plan(_: int) -> Tensor:
        return get_scheduler_metadata(
            batch_size=len(case.keys), num_heads_q=case.heads, num_heads_kv=case.kv_heads, headdim=case.head_size,
            cache_seqlens=batch.seq_lens, qkv_dtype=q.dtype, page_size=PAGE_SIZE, **shared,
        )  # fmt: skip

    metadata = plan(0)

    def call(index: int) -> Tensor:
        flash_attn_varlen_func(
            q, batch.k_caches[index], batch.v_caches[index], seqused_k=batch.seq_lens, out=out,
            block_table=batch.block_table, scheduler_metadata=metadata, fa_version=3, softcap=case.softcap or 0.0,
            **shared,
        )  # fmt: skip
        return out

    # With an e4m3 cache it rounds the softmax weights to e4m3 too.
    return Contender(call, gpu_plan=plan, tolerance=0.2 if case.fp8 else TOLERANCE)


def _refuse_options(batch: Batch) -> None:
    if batch.case.fp8 or batch.case.softcap:
        raise ValueError("is measured only on a bf16 cache, with no soft cap")


def cudnn(batch: Batch) -> Contender:
    """Dense attention, on copies of the caches gathered beforehand."""
    _refuse_options(batch)
    lengths = set(zip(batch.case.queries, batch.case.keys, strict=True))
    if len(lengths) > 1:
        raise ValueError("dense attention needs requests of one length")
    [(queries, keys)] = lengths
    if queries not in (1, keys):
        raise ValueError("torch offers cuDNN's causal mask only aligned top-left")
    q = batch.q.unflatten(0, (-1, queries)).transpose(1, 2)
    k, v = (
        half[:, batch.block_table].flatten(2, 3)[:, :, :keys].contiguous().transpose(2, 3).unbind()
        for half in batch.caches.chunk(2, dim=-1)
    )

    def call(index: int) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = F.scaled_dot_product_attention(q, k[index], v[index], is_causal=queries > 1, enable_gqa=True)
        return out.transpose(1, 2)

    return Contender(call)


def flashinfer(batch: Batch) -> Contender:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithPagedKVCacheWrapper

    _refuse_options(batch)
    case, out = batch.case, torch.empty_like(batch.q)
    workspace = batch.q.new_zeros(512 << 20, dtype=torch.uint8)
    page_start = torch.tensor([0, *accumulate(batch.page_counts)], dtype=torch.int32)
    last_page_keys = (batch.seq_lens.cpu() - 1) % PAGE_SIZE + 1
    arguments = [page_start, batch.page_ids, last_page_keys, case.heads, case.kv_heads, case.head_size, PAGE_SIZE]
    options: dict[str, object] = {"q_data_type": batch.q.dtype, "kv_data_type": batch.q.dtype}
    if max(case.queries) == 1:
        wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
    else:
        # Left to choose, it runs a few queries on its Hopper prefill kernel, which does not split keys.
        wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2" if case.is_decode else "auto")
        arguments.insert(0, batch.query_start.cpu())
        options["causal"] = True

    def plan(_: int) -> None:
        wrapper.plan(*arguments, **options)

    plan(0)
    return Contender(
        lambda index: wrapper.run(batch.q, (batch.k_caches[index], batch.v_caches[index]), out=out), host_plan=plan
    )


class Peer(NamedTuple):
    package: str
    prepare: Callable[[Batch], Contender]


PEERS = {"fa3": Peer("vllm", fa3), "cudnn": Peer("torch", cudnn), "flashinfer": Peer("flashinfer", flashinfer)}


def installed_peers() -> list[str]:
    return [name for name, peer in PEERS.items() if find_spec(peer.package)]
