"""Other libraries' attention, each called as a serving engine would call it."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastbackend.bench.batch import AttentionCase, Batch
from fastbackend.bench.masks import Pattern
from fastbackend.bench.measure import Contender
from fastbackend.bench.vllm_peers import fa3, fa4, takes_fa4, triton


def _refuse_options(batch: Batch, *patterns: Pattern) -> None:
    if batch.case.fp8 or batch.case.softcap:
        raise ValueError("is measured only on a bf16 cache, with no soft cap")
    if batch.case.sinks or batch.case.pattern not in (Pattern(), *patterns):
        raise ValueError("is not measured with this mask, or with sinks")


def cudnn(batch: Batch) -> Contender:
    """Dense attention, on copies of the caches gathered beforehand."""
    _refuse_options(batch, Pattern(encoder=True))
    lengths = set(zip(batch.case.queries, batch.case.keys, strict=True))
    if len(lengths) > 1:
        raise ValueError("dense attention needs requests of one length")
    [(queries, keys)] = lengths
    if queries not in (1, keys):
        raise ValueError("torch offers cuDNN's causal mask only aligned top-left")
    causal = queries > 1 and not batch.case.pattern.encoder
    q = batch.q.unflatten(0, (-1, queries)).transpose(1, 2)
    k, v = (
        half[:, batch.block_table].flatten(2, 3)[:, :, :keys].contiguous().transpose(2, 3).unbind()
        for half in batch.caches.chunk(2, dim=-1)
    )

    def call(index: int) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = F.scaled_dot_product_attention(q, k[index], v[index], is_causal=causal, enable_gqa=True)
        return out.transpose(1, 2)

    return Contender(call)


def flashinfer(batch: Batch) -> Contender:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithPagedKVCacheWrapper

    _refuse_options(batch)
    case, out = batch.case, torch.empty_like(batch.q)
    workspace = batch.q.new_zeros(512 << 20, dtype=torch.uint8)
    page_start = torch.tensor([0, *accumulate(batch.page_counts)], dtype=torch.int32)
    last_page_keys = (batch.seq_lens.cpu() - 1) % batch.page_size + 1
    arguments = [page_start, batch.page_ids, last_page_keys, case.heads, case.kv_heads, case.head_size, batch.page_size]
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


_GENERAL = {"fa3": Peer("vllm", fa3), "cudnn": Peer("torch", cudnn), "flashinfer": Peer("flashinfer", flashinfer)}
PEERS = _GENERAL | {"fa4": Peer("vllm", fa4), "triton": Peer("vllm", triton)}


def stock_peer(case: AttentionCase) -> str:
    """What the installed vLLM runs for this case on a Hopper, or for a tree what SGLang does."""
    return "triton" if case.pattern.span else "fa4" if takes_fa4(case) else "fa3"


def installed_peers(cases: Iterable[AttentionCase] = ()) -> list[str]:
    """The general ones, and whichever others an engine would run for these cases."""
    wanted = {*_GENERAL, *map(stock_peer, cases)}
    return [name for name, peer in PEERS.items() if name in wanted and find_spec(peer.package)]
