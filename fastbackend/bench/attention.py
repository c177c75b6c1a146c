"""Attention cases: ours against the kernels that vLLM runs, cuDNN and FlashInfer."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from fastbackend import Mask, paged_attention, plan_attention, plan_varlen_attention, varlen_attention
from fastbackend.bench.batch import AttentionCase, Batch
from fastbackend.bench.measure import OURS, Contender, Result, measure
from fastbackend.bench.peers import PEERS
from fastbackend.bench.pool import Pool
from fastbackend.bench.timing import THOROUGH, Effort

GROUPS = {
    "decode": (
        "1x1/1024", "1x1/32768", "8x1/4096", "32x1/1024", "64x1/4096", "256x1/1024", "1x1/65536+63x1/512", "32x4/4096",
    ),
    "prefill": ("16x512/512", "8x1024/1024", "2x4096/4096", "1x16384/16384", "1x512/16384", "128x1/2048+1x2048/2048"),
}  # fmt: skip


def _with(options: str, *batches: str) -> tuple[str, ...]:
    return tuple(f"{batch}@{options}" for batch in batches)


# These run only when they are named, and are reported apart.
NAMED_GROUPS = {
    "shared": ("1x64x1/8192,384", "1x256x1/2048,256", "16x8x1/4096,1024", "4x16x1/32768,512@32/4/128"),
    "split": (
        "1x32/8192", "1x32/8192@8/1/128", "1x32/8192@4/1/256", "1x4/32768@16/1/128", "1x1024/1024@4/1/256",
    ),
    "sharp": ("2x4096/4096@q6", "2x4096/4096@q30", "2x4096/4096@cap50"),
    # Llama 4. Pages of 64 are the default of vLLM 0.36.
    "chunks": _with(
        "40/8/128@chunk8192@page64", "1x1/30000", "64x1/4096", "32x1/20000", "32x4/12000", "2x4096/4096",
        "1x16384/16384", "1x2048/9000", "64x1/12000+1x2048/17000",
    ),
    # Gemma 3 27B and 12B, in a global and a local layer.
    "ranges": (
        *_with("32/16/128@ranges256@page64", "8x600/600", "1x4096/4096", "64x1/2048+1x1100/1100"),
        *_with("32/16/128@ranges256@window1024@page64", "1x4096/4096", "1x2048/16384"),
        *_with("16/8/256@ranges256@page64", "8x600/600", "1x4096/4096"),
        *_with("16/8/256@ranges256@window1024@page64", "1x4096/4096"),
    ),
    "trees": _with("tree4", "1x8/4096", "1x64/16384", "8x16/2048", "32x8/4096", "32x32/1024", "4x8x16/4096,512"),
    # BERT, ModernBERT, SigLIP, and Qwen2.5-VL's windows and whole images.
    "encoders": (
        *_with("12/12/64@encoder", "256x32/32", "32x512/512", "64x20/20+16x200/200+4x512/512", "2x8192/8192"),
        *_with("12/12/64@encoder@window65", "32x512/512", "2x8192/8192"),
        *_with("16/16/72@encoder", "1x4096/4096", "8x729/729"),
        *_with("16/16/80@encoder", "64x64/64", "1x4096/4096"),
    ),
    # Phi-3.
    "head96": _with(
        "32/32/96", "1x1/4096", "64x1/4096", "32x4/4096", "8x1024/1024", "2x4096/4096", "1x512/16384",
        "128x1/2048+1x2048/2048",
    ),
    # Qwen3.5, and Gemma 3 12B in a local layer.
    "fp8-256": (
        *_with(
            "16/4/256@fp8@page64", "1x1/32768", "64x1/4096", "32x4/4096", "2x4096/4096", "1x512/16384",
            "128x1/2048+1x2048/2048",
        ),
        *_with("16/8/256@fp8@window1024@page64", "64x1/4096", "2x4096/4096"),
    ),
}  # fmt: skip


def attention_cases(names: Iterable[str], heads: int, kv_heads: int, head_size: int) -> list[AttentionCase]:
    """Each name is a group, or a batch as `AttentionCase.parse` reads it."""
    groups = GROUPS | NAMED_GROUPS
    batches = {batch: name if name in NAMED_GROUPS else None for name in names for batch in groups.get(name, [name])}
    return [
        AttentionCase.parse(batch, heads, kv_heads, head_size)._replace(group=group) for batch, group in batches.items()
    ]


def ours(batch: Batch) -> Contender:
    case, pattern, out = batch.case, batch.case.pattern, torch.empty_like(batch.q)
    if pattern.encoder:
        return _our_encoder(batch, out)
    make_plan = partial(
        plan_attention, batch.query_start, batch.seq_lens, num_tokens=len(batch.q), num_heads=case.heads,
        num_kv_heads=case.kv_heads, head_size=case.head_size, block_table=batch.block_table, page_size=batch.page_size,
        window=pattern.window, mask=Mask(pattern.chunk, batch.ranges(), batch.tree()),
    )  # fmt: skip
    plan, longest = make_plan(), max(case.queries)

    def call(index: int) -> Tensor:
        return paged_attention(
            batch.q, batch.k_caches[index], batch.v_caches[index], batch.block_table, batch.query_start, batch.seq_lens,
            plan=plan, out=out, max_query_len=longest, softcap=case.softcap, window=pattern.window, sinks=batch.sinks,
        )  # fmt: skip

    return Contender(call, lambda _: make_plan(out=plan), tolerance=case.tolerance, negligible=case.negligible)


def _our_encoder(batch: Batch, out: Tensor) -> Contender:
    case, inputs = batch.case, [batch.keys_and_values(index) for index in range(batch.count)]
    make_plan = partial(
        plan_varlen_attention, batch.query_start, num_tokens=len(batch.q), max_len=max(case.keys), num_heads=case.heads,
        num_kv_heads=case.kv_heads, head_size=case.head_size, window=case.pattern.window,
    )  # fmt: skip
    plan = make_plan()

    def call(index: int) -> Tensor:
        return varlen_attention(batch.q, *inputs[index], plan, softcap=case.softcap, sinks=batch.sinks, out=out)

    return Contender(call, gpu_plan=lambda _: make_plan(), negligible=case.negligible)


def bench_batch(batch: Batch, peers: Iterable[str], effort: Effort = THOROUGH) -> Result:
    case = batch.case
    makers = {OURS: partial(ours, batch)} | {name: partial(PEERS[name].prepare, batch) for name in peers}
    group = case.group or ("decode" if case.is_decode else "prefill and mixed")
    return Result(group, case.name, case.flops, case.traffic, measure(batch, makers, effort))


def bench_attention(case: AttentionCase, pool: Pool, peers: Iterable[str], effort: Effort = THOROUGH) -> Result:
    return bench_batch(Batch(case, pool, effort.run_us), peers, effort)
