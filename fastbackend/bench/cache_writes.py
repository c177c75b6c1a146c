"""Times a write to the KV cache, with RoPE and the heads' norms before it: ours beside vLLM's CUDA kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastbackend import rope_write_kv, write_kv
from fastbackend.bench import timing
from fastbackend.bench.batch import PAGE_SIZE
from fastbackend.bench.measure import OURS, TOLERANCE, Contender, Result, measure
from fastbackend.bench.norms import E4M3_TOLERANCE, EPS, STATIC_SCALE
from fastbackend.bench.pool import Pool
from fastbackend.bench.vllm_library import vllm_kernels
from fastbackend.ops import reference

_POSITIONS = 4096


class CacheCase(NamedTuple):
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    fp8: bool  # of the cache
    rotates: bool
    normalizes: bool  # each head of q and k, before the rotation

    @property
    def op(self) -> str:
        return "rope_write_kv" if self.rotates else "write_kv"

    @property
    def traffic(self) -> int:
        return self.tokens * self.head_size * (4 * self.heads * self.rotates + (6 if self.fp8 else 8) * self.kv_heads)

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}/{self.head_size}"
        return f"{self.op} {self.tokens}@{heads}{' norms' * self.normalizes}{' fp8' * self.fp8}"


class CacheInputs:
    """The output of a fused QKV projection, and where its tokens go."""

    def __init__(self, case: CacheCase, device: str, run_us: float) -> None:
        self.case, self.count = case, timing.run_length(0, case.traffic, run_us)
        tokens, heads, kv_heads, size = case[:4]
        self.qkv = torch.randn(tokens, heads + 2 * kv_heads, size, dtype=torch.bfloat16, device=device)
        self.pages = 1 + tokens // 4
        self.slots = torch.randperm(self.pages * PAGE_SIZE, device=device)[:tokens]
        self.positions = torch.randint(_POSITIONS, (tokens,), device=device)
        angles = 2 * torch.pi * torch.rand(_POSITIONS, size // 2, device=device)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1).bfloat16()
        self.weight = self.qkv.new_empty(size).uniform_(0.5, 1.5) if case.normalizes else None
        self.scale = torch.full((), STATIC_SCALE if case.fp8 else 1.0, device=device)

    def _split(self, qkv: Tensor) -> list[Tensor]:
        return list(qkv.split([self.case.heads, self.case.kv_heads, self.case.kv_heads], 1))

    def expected(self) -> Tensor:
        *both, v = self._split(self.qkv.float())
        if self.case.normalizes:
            both = [reference.rms_norm(part, self.weight, EPS) for part in both]
        if self.case.rotates:
            both = [reference.rope(part, self.positions, self.cos_sin) for part in both]
        return torch.cat([*both, v], 1)

    def _new_operands(self) -> list[Tensor]:
        dtype = torch.float8_e4m3fn if self.case.fp8 else self.qkv.dtype
        cache = self.qkv.new_zeros(self.pages, PAGE_SIZE, self.case.kv_heads, 2 * self.case.head_size, dtype=dtype)
        return [*self._split(self.qkv.clone()), *cache.chunk(2, -1)]

    def contender(self, run: Callable[..., Tensor]) -> Contender:
        """`run` takes q, k, v and the two caches, may overwrite them, and returns the final q."""

        def afresh() -> Tensor:
            q = run(*(operands := self._new_operands()))
            stored = (cache.float().flatten(0, 1)[self.slots] * self.scale for cache in operands[-2:])
            return torch.cat([q, *stored], 1)

        own = self._new_operands()
        return Contender(lambda _: run(*own), tolerance=E4M3_TOLERANCE if self.case.fp8 else TOLERANCE, afresh=afresh)


def _ours(inputs: CacheInputs, q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
    scale, weight = inputs.scale if inputs.case.fp8 else None, inputs.weight
    if inputs.case.rotates:
        rope_write_kv(
            q, k, v, inputs.positions, inputs.cos_sin, k_cache, v_cache, inputs.slots, k_scale=scale, v_scale=scale,
            q_weight=weight, k_weight=weight, eps=EPS,
        )  # fmt: skip
    else:
        write_kv(k, v, k_cache, v_cache, inputs.slots, k_scale=scale, v_scale=scale)
    return q


def _vllm(inputs: CacheInputs, q: Tensor, k: Tensor, v: Tensor, *caches: Tensor) -> Tensor:
    case, kernels = inputs.case, vllm_kernels()

    def normalized(x: Tensor) -> Tensor:
        kernels.rms_norm(out := x.new_empty(x.shape), x, inputs.weight, EPS)
        return out

    if case.normalizes:
        q, k = normalized(q), normalized(k)
    if case.rotates:
        kernels.rotary_embedding(inputs.positions, q.flatten(1), k.flatten(1), case.head_size, inputs.cos_sin, True)
    if case.fp8:
        caches = tuple(cache.view(torch.uint8) for cache in caches)
    vllm_kernels("_C_cache_ops").reshape_and_cache_flash(
        k, v, *caches, inputs.slots, "fp8" if case.fp8 else "auto", inputs.scale, inputs.scale
    )
    return q


_CONTENDERS: dict[str, Callable[..., Tensor]] = {OURS: _ours, "vllm": _vllm}


def bench_cache_write(case: CacheCase, pool: Pool, peers: Sequence[str], effort: timing.Effort) -> Result:
    inputs = CacheInputs(case, pool.device, effort.run_us)
    makers = {name: partial(inputs.contender, partial(_CONTENDERS[name], inputs)) for name in (OURS, *peers)}
    return Result(case.op, str(case), 0, case.traffic, measure(inputs, makers, effort))
