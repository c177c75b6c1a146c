"""Attention cases: ours against FlashAttention-3, cuDNN and FlashInfer."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from fastbackend.bench.batch import AttentionCase, Batch
from fastbackend.bench.measure import OURS, Contender, Result, measure
from fastbackend.bench.peers import PEERS
from fastbackend.bench.pool import Pool
from fastbackend.ops.attention import paged_attention
from fastbackend.ops.plan import plan_attention

GROUPS = {
    "decode": (
        "1x1/1024", "1x1/32768", "8x1/4096", "32x1/1024", "64x1/4096", "256x1/1024", "1x1/65536+63x1/512", "32x4/4096",
    ),
    "prefill": ("16x512/512", "8x1024/1024", "2x4096/4096", "1x16384/16384", "1x512/16384", "128x1/2048+1x2048/2048"),
}  # fmt: skip


def attention_cases(names: Iterable[str], heads: int, kv_heads: int, head_size: int) -> list[AttentionCase]:
    """Each name is one of `GROUPS`, or a batch as `AttentionCase.parse` reads it."""
    batches = dict.fromkeys(batch for name in names for batch in GROUPS.get(name, [name]))
    return [AttentionCase.parse(batch, heads, kv_heads, head_size) for batch in batches]


def ours(batch: Batch) -> Contender:
    case, out = batch.case, torch.empty_like(batch.q)
    make_plan = partial(
        plan_attention, batch.query_start, batch.seq_lens, num_tokens=len(batch.q), num_heads=case.heads,
        num_kv_heads=case.kv_heads, head_size=case.head_size,
    )  # fmt: skip
    plan, longest = make_plan(), max(case.queries)

    def call(index: int) -> Tensor:
        return paged_attention(
            batch.q, batch.k_caches[index], batch.v_caches[index], batch.block_table, batch.query_start, batch.seq_lens,
            plan=plan, out=out, max_query_len=longest,
        )  # fmt: skip

    return Contender(call, gpu_plan=lambda _: make_plan(out=plan))


def bench_attention(case: AttentionCase, pool: Pool, peers: Iterable[str]) -> Result:
    batch = Batch(case, pool)
    makers = {OURS: partial(ours, batch)} | {name: partial(PEERS[name].prepare, batch) for name in peers}
    group = "decode" if case.is_decode else "prefill and mixed"
    return Result(group, case.name, case.flops, case.traffic, measure(batch, makers))
