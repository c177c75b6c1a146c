"""Attention cases: ours against FlashAttention-3, cuDNN and FlashInfer."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from fastbackend.bench.batch import PAGE_SIZE, AttentionCase, Batch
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
# These run only when they are named, and are reported apart.
NAMED_GROUPS = {
    "shared": ("1x64x1/8192,384", "1x256x1/2048,256", "16x8x1/4096,1024", "4x16x1/32768,512@32/4/128"),
    "split": (
        "1x32/8192", "1x32/8192@8/1/128", "1x32/8192@4/1/256", "1x4/32768@16/1/128", "1x1024/1024@4/1/256",
    ),
    "sharp": ("2x4096/4096@q6", "2x4096/4096@q30", "2x4096/4096@cap50"),
}  # fmt: skip


def attention_cases(names: Iterable[str], heads: int, kv_heads: int, head_size: int) -> list[AttentionCase]:
    """Each name is a group, or a batch as `AttentionCase.parse` reads it."""
    groups = GROUPS | NAMED_GROUPS
    batches = {batch: name if name in NAMED_GROUPS else None for name in names for batch in groups.get(name, [name])}
    return [
        AttentionCase.parse(batch, heads, kv_heads, head_size)._replace(group=group) for batch, group in batches.items()
    ]


def ours(batch: Batch) -> Contender:
    case, out = batch.case, torch.empty_like(batch.q)
    make_plan = partial(
        plan_attention, batch.query_start, batch.seq_lens, num_tokens=len(batch.q), num_heads=case.heads,
        num_kv_heads=case.kv_heads, head_size=case.head_size, block_table=batch.block_table, page_size=PAGE_SIZE,
    )  # fmt: skip
    plan, longest = make_plan(), max(case.queries)

    def call(index: int) -> Tensor:
        return paged_attention(
            batch.q, batch.k_caches[index], batch.v_caches[index], batch.block_table, batch.query_start, batch.seq_lens,
            plan=plan, out=out, max_query_len=longest, softcap=case.softcap,
        )  # fmt: skip

    return Contender(call, gpu_plan=lambda _: make_plan(out=plan))


def bench_batch(batch: Batch, peers: Iterable[str]) -> Result:
    case = batch.case
    makers = {OURS: partial(ours, batch)} | {name: partial(PEERS[name].prepare, batch) for name in peers}
    group = case.group or ("decode" if case.is_decode else "prefill and mixed")
    return Result(group, case.name, case.flops, case.traffic, measure(batch, makers))


def bench_attention(case: AttentionCase, pool: Pool, peers: Iterable[str]) -> Result:
    return bench_batch(Batch(case, pool), peers)
