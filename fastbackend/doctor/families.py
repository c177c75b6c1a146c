"""Small calls that reach every family of kernels. On CPU tensors the same calls give the reference's results."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fastbackend import (
    Mask,
    PackedWeight,
    add_rms_norm,
    attention,
    gated_linear,
    linear,
    pack_fp4,
    pack_int4,
    pack_weight,
    paged_attention,
    plan_attention,
    plan_varlen_attention,
    quantize,
    quantized_rms_norm,
    rms_norm,
    rope_write_kv,
    scaled_linear,
    varlen_attention,
    write_kv,
)
from fastbackend.doctor.experts_family import experts_family

_PAGE_SIZE = 16
_E4M3 = torch.float8_e4m3fn


class Rig:
    """Makes the same inputs for any device."""

    def __init__(self, device: str, dtype: torch.dtype, max_head_size: int) -> None:
        self.device, self.dtype = device, dtype
        self.head_sizes = [size for size in (64, 128, 256) if size <= max_head_size]
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, std: float = 1) -> Tensor:
        return torch.randn(shape, generator=self._generator).mul_(std).to(self.dtype).to(self.device)

    def shuffled(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randperm(count, generator=self._generator, dtype=dtype).to(self.device)

    def uint8(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, dtype=torch.uint8).to(self.device)

    def int32(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


# A family yields each result with its description before waiting for it, so that a hang can be named.
Results = Iterator[tuple[str, Tensor]]
Family = Callable[[Rig], Results]


def _linear(rig: Rig, shapes: Sequence[tuple[int, int, int]], gated: bool = False) -> Results:
    for m, n, k in shapes:
        x, weight = rig.normal(m, k), rig.normal(n, k, std=k**-0.5)
        out = gated_linear(x, weight) if gated else linear(x, weight, rig.normal(n), constant_weight=True)
        yield f"M={m} N={n} K={k}", out


def _scaled_linear(rig: Rig) -> Results:
    for m, n, k, block in (8, 256, 4096, False), (300, 520, 384, True), (1100, 6920, 256, False):
        # Values that survive quantization, since a GPU and the CPU may round a tie in different ways.
        x = rig.normal(m, k, std=64).to(_E4M3).to(rig.dtype)
        x[:, ::128] = 448
        weight = rig.normal(n, k).to(_E4M3)
        normalized, _ = quantized_rms_norm(x, x, x.new_full((k,), 3), 1e-5, block=block)
        for source, (values, scale) in ("quantize", quantize(x, block=block)), ("norm", normalized):
            out = scaled_linear(values, weight, scale, k**-0.5, out_dtype=rig.dtype)
            yield f"M={m} N={n} K={k}, after {source}", out


def _packed_linear(rig: Rig) -> Results:
    for m, n, k in ((8, 256, 4096), (300, 528, 384)) if rig.dtype == torch.bfloat16 else ():
        x, weight = rig.normal(m, k), rig.normal(n, k, std=k**-0.5)
        weight[::7, 3] *= 2**-20  # escapes, of which the first row has more than fit beside their values
        weight[0, :8] *= 2**-20
        packed = pack_weight(weight)
        yield f"M={m} N={n} K={k}", linear(x, packed, rig.normal(n), constant_weight=True)
        yield f"M={m} N={n} K={k}, gated", gated_linear(x, packed)


def _four_bit_linear(pack: Callable[[Rig, Tensor], Iterator[tuple[str, PackedWeight]]], rig: Rig) -> Results:
    for m, n, k in (8, 256, 4096), (300, 528, 384):
        x = rig.normal(m, k)
        for form, weight in pack(rig, rig.uint8(0, 16, n, k)):
            yield f"M={m} N={n} K={k}, {form}", linear(x, weight, rig.normal(n), constant_weight=True)
            yield f"M={m} N={n} K={k}, {form}, gated", gated_linear(x, weight)


def _int4_weights(rig: Rig, codes: Tensor) -> Iterator[tuple[str, PackedWeight]]:
    n, k = codes.shape
    yield "groups of 128", pack_int4(codes, rig.normal(n, k // 128, std=k**-0.5 / 4))
    zeros = rig.uint8(0, 16, n, k // 32)
    yield "groups of 32 with zero points", pack_int4(codes, rig.normal(n, k // 32, std=k**-0.5 / 6), zeros)


def _fp4_weights(rig: Rig, codes: Tensor) -> Iterator[tuple[str, PackedWeight]]:
    n, k = codes.shape
    yield "MXFP4", pack_fp4(codes, rig.uint8(119, 123, n, k // 32), dtype=rig.dtype)
    yield "NVFP4", pack_fp4(codes, rig.normal(n, k // 16, std=64).abs().to(_E4M3), k**-0.5 / 192, dtype=rig.dtype)


def _paged_attention(
    rig: Rig,
    requests: Sequence[tuple[int, int]],
    heads: tuple[int, int],
    e4m3: bool = False,
    sizes: Sequence[int] = (),
    **options: Any,
) -> Results:
    """`requests` are pairs of queries and keys."""
    queries, keys = zip(*requests, strict=True)
    columns = -(-max(keys) // _PAGE_SIZE)
    table = rig.shuffled(len(requests) * columns, torch.int32).view(-1, columns)
    lengths = rig.int32([0, *accumulate(queries)]), rig.int32(keys)
    for size in sizes or rig.head_sizes[: 2 if e4m3 else None]:
        q = rig.normal(sum(queries), heads[0], size, std=2)
        k, v = (
            rig.normal(table.numel(), _PAGE_SIZE, heads[1], 2 * size).to(_E4M3 if e4m3 else rig.dtype).split(size, -1)
        )
        out, lse = paged_attention(q, k, v, table, *lengths, return_lse=True, max_query_len=max(queries), **options)
        yield f"D={size}", out
        # An error in the logarithm would hide behind its size.
        yield f"D={size}, softmax sums", lse.cpu().exp()[..., None]


def _attention_options(rig: Rig) -> Results:
    for requests in [(1, 300), (3, 90)], [(150, 300), (1, 20)]:
        yield from _paged_attention(rig, requests, (6, 2), window=100, softcap=5.0, sinks=rig.normal(6, std=3))
    q, k, v = (rig.normal(2, 70, heads, 80) for heads in (4, 2, 2))
    yield "dense, D=80", attention(q, k, v, causal=False)


def _e4m3_cache(rig: Rig) -> Results:
    cache = rig.normal(4, _PAGE_SIZE, 2, 128).to(_E4M3)
    k, v = rig.normal(2, 37, 2, 64)
    k_cache, v_cache = cache.split(64, -1)
    write_kv(k, v, k_cache, v_cache, rig.shuffled(4 * _PAGE_SIZE)[:37], k_scale=0.5, v_scale=2.0)
    yield "write_kv", cache
    for requests in [(1, 3000), (3, 90)], [(150, 300), (1, 20)]:
        yield from _paged_attention(rig, requests, (8, 2), e4m3=True, k_scale=0.7, v_scale=1.5)


def _wide_e4m3_cache(rig: Rig) -> Results:
    for requests in [(1, 3000), (3, 90)], [(150, 300), (1, 20)]:
        yield from _paged_attention(rig, requests, (8, 2), e4m3=True, sizes=[256], k_scale=0.7, v_scale=1.5)


def _heads_of_96(rig: Rig) -> Results:
    yield from _paged_attention(rig, [(150, 300), (1, 20)], (4, 4), sizes=[80, 96])


def _attention_masks(rig: Rig) -> Results:
    ranges = rig.int32([160, 290, 100, 155, 0, 0, 0, 0]).view(2, 2, 2)
    tree = rig.int32([0b1, 0b11, 0b101, 0b1011, 0b10101, -1]).long()
    for name, requests, mask in (
        ("chunks, decode", [(1, 3000), (3, 97)], Mask(chunk=96)),
        ("chunks, prefill", [(150, 300), (1, 20)], Mask(chunk=96)),
        ("ranges", [(150, 300), (1, 20)], Mask(ranges=ranges)),
        ("tree", [(5, 900), (1, 20)], Mask(tree=tree)),
    ):
        yield from ((f"{name}, {label}", out) for label, out in _paged_attention(rig, requests, (8, 2), mask=mask))


def _shared_prefix(rig: Rig) -> Results:
    """Enough requests on a long enough prefix for the planner to share it."""
    requests, shared, own = 48, 64, 3  # The last two are pages.
    pages = rig.shuffled(shared + requests * own, torch.int32)
    table = torch.cat([pages[:shared].expand(requests, -1), pages[shared:].view(requests, own)], 1)
    lengths = rig.int32(range(requests + 1)), rig.int32([shared * _PAGE_SIZE + 1 + i for i in range(requests)])
    for size, dtype in *((size, rig.dtype) for size in rig.head_sizes), (128, _E4M3):
        q = rig.normal(requests, 8, size, std=2)
        k, v = rig.normal(len(pages), _PAGE_SIZE, 2, 2 * size).to(dtype).split(size, -1)
        plan = plan_attention(
            *lengths, num_tokens=requests, num_heads=8, num_kv_heads=2, head_size=size, block_table=table,
            page_size=_PAGE_SIZE,
        )  # fmt: skip
        for hint in 1, 1024:
            out = paged_attention(q, k, v, table, *lengths, plan=plan, max_query_len=hint)
            yield f"D={size}{', e4m3' * (dtype == _E4M3)}, max_query_len={hint}", out


def _varlen_attention(rig: Rig) -> Results:
    starts = rig.int32([0, 300, 301, 370])
    for size, window in (64, None), (64, 65), (72, None), (96, None):
        q, k, v = rig.normal(370, 8, size).split([4, 2, 2], 1)
        plan = plan_varlen_attention(
            starts, num_tokens=370, max_len=300, num_heads=4, num_kv_heads=2, head_size=size, window=window
        )
        yield f"D={size}, window={window}", varlen_attention(q, k, v, plan)


def _cache_writes(rig: Rig) -> Results:
    tokens, size = 37, 64
    q, k, v = rig.normal(tokens, 8, size).split([4, 2, 2], 1)
    cache, slots = rig.normal(4, _PAGE_SIZE, 2, 2 * size), rig.shuffled(4 * _PAGE_SIZE)[:tokens]
    k_cache, v_cache = cache.split(size, -1)
    write_kv(k, v, k_cache, v_cache, slots)
    yield "write_kv", cache
    rope_write_kv(q, k, v, rig.shuffled(tokens), rig.normal(tokens, size), k_cache, v_cache, slots)
    yield "rope_write_kv, cache", cache
    yield "rope_write_kv, q", q


def _norms(rig: Rig) -> Results:
    for hidden in 576, 4096, 16384:
        x, residual, weight = rig.normal(5, hidden), rig.normal(5, hidden), rig.normal(hidden)
        yield f"rms_norm, hidden={hidden}", rms_norm(x, weight, 1e-5)
        for name, result in zip(("out", "sum"), add_rms_norm(x, residual, weight, 1e-5), strict=True):
            yield f"add_rms_norm, hidden={hidden}, {name}", result


# The simplest come first. The GEMM shapes reach a split K, unaligned rows, several tiles for each SM, and multicast.
FAMILIES: dict[str, Family] = {
    "norm": _norms,
    "cache-write": _cache_writes,
    "linear-decode": partial(_linear, shapes=[(1, 256, 64), (8, 256, 4096), (40, 1001, 520)]),
    "linear-prefill": partial(_linear, shapes=[(300, 520, 264), (1100, 6920, 200), (512, 8704, 512)]),
    "linear-gated": partial(_linear, shapes=[(8, 256, 4096), (1100, 4112, 264)], gated=True),
    "attention-decode": partial(_paged_attention, requests=[(1, 1), (1, 130), (4, 70), (1, 17)] * 18, heads=(8, 2)),
    "attention-split": partial(_paged_attention, requests=[(1, 5000)], heads=(4, 1)),
    "attention-prefill": partial(_paged_attention, requests=[(300, 300), (70, 900), (1, 40)], heads=(8, 2)),
    "attention-options": _attention_options,
    "fp8-linear": _scaled_linear,
    "fp8-cache": _e4m3_cache,
    "packed-linear": _packed_linear,
    "int4-linear": partial(_four_bit_linear, _int4_weights),
    "fp4-linear": partial(_four_bit_linear, _fp4_weights),
    "attention-masks": _attention_masks,
    "attention-varlen": _varlen_attention,
    "attention-96": _heads_of_96,
    "fp8-cache-256": _wide_e4m3_cache,
    "attention-shared": _shared_prefix,
    "experts": experts_family,
}
TUNED = ("experts", *(name for name in FAMILIES if "linear" in name))  # they read the tuning table
HOPPER_ONLY: tuple[str, ...] = (
    *("fp8-linear", "fp8-cache", "packed-linear", "int4-linear", "fp4-linear"),
    *("attention-masks", "attention-96", "fp8-cache-256", "attention-shared", "experts"),
)
