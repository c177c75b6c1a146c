"""A layer of experts to time, and its tensors."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbackend import PackedWeight, pack_fp4, pack_int4, pack_weight
from fastbackend.bench import timing
from fastbackend.bench.measure import TOLERANCE
from fastbackend.bench.pool import Pool, clones
from fastbackend.bench.quantized import MXFP4_GROUP, Fp4, Int4
from fastbackend.ops import reference

SIZE_STEP = 32  # of H and I, so that every format can hold them
_CHECKED_TOKENS = 64


class LayerShape(NamedTuple):
    hidden: int
    inner: int
    experts: int
    k: int

    @classmethod
    def parse(cls, text: str) -> "LayerShape":
        if not re.fullmatch(r"[1-9]\d{0,5}(/[1-9]\d{0,5}){3}", text):
            raise ValueError(f"a layer must be H/I/E/k, such as 2048/768/128/8, got {text!r}")
        shape = cls(*map(int, text.split("/")))
        if shape.hidden % SIZE_STEP or shape.inner % SIZE_STEP or shape.k > shape.experts:
            raise ValueError(
                f"a layer must have an H and I that are multiples of {SIZE_STEP}, and k at most E, got {text!r}"
            )
        if shape.experts > 1024 or shape.k > 32:
            raise ValueError(f"a layer must have an E of at most 1024 and a k of at most 32, got {text!r}")
        return shape

    @property
    def int4_group(self) -> int:
        return math.gcd(128, self.hidden, self.inner)

    def __str__(self) -> str:
        return "/".join(map(str, self))


class ExpertsCase(NamedTuple):
    shape: LayerShape
    tokens: int
    weights: str = "bf16"  # one of gemm_config.FORMATS
    skew: float = 0  # the standard deviation of what each expert adds to its logits, whose own is 1

    @property
    def group(self) -> str:
        size = "small" if self.tokens <= (128 if self.weights == "fp8-block" else 64) else "large"
        return f"{size}, skewed" if self.skew else size

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.shape.k * self.shape.hidden * self.shape.inner

    def __str__(self) -> str:
        return f"{self.tokens} x {self.shape}" + (f", skew {self.skew:g}" if self.skew else "")


@dataclass(frozen=True, eq=False)
class Stack:
    """Copies of one weight that together do not fit in L2."""

    copies: list[Any]
    scale: Tensor | None = None
    rounded: Sequence[Int4 | Fp4] = ()  # each expert of a 4-bit weight, before it was packed

    def matrix(self, expert: int) -> Tensor:
        weight = self.copies[0]
        if isinstance(weight, PackedWeight):
            return weight.unpack(expert=expert)
        return weight[expert] if self.scale is None else reference.dequantize(weight[expert], self.scale[expert])


def _four_bits(weight: Tensor, case: ExpertsCase) -> tuple[PackedWeight, Sequence[Int4 | Fp4]]:
    def stacked(parts: Sequence[Any]) -> list[Any]:
        return [torch.stack(field) if isinstance(field[0], Tensor) else None for field in zip(*parts, strict=True)]

    if case.weights == "fp4":
        floats = [Fp4.of(matrix, MXFP4_GROUP, weight.dtype) for matrix in weight]
        return pack_fp4(*stacked(floats)[:2]), floats
    integers = [Int4.of(matrix, case.shape.int4_group, case.weights == "int4-zeros", weight.dtype) for matrix in weight]
    return pack_int4(*stacked(integers)), integers


def _stack(pool: Pool, case: ExpertsCase, n: int, k: int) -> Stack:
    weights, count = case.weights, case.shape.experts
    fp8 = weights.startswith("fp8")
    weight, scale = pool.copies(1, count, n, k, fp8=fp8)[0], None
    if fp8:
        shape = (n, 1) if weights == "fp8" else (-(-n // reference.SCALE_BLOCK), -(-k // reference.SCALE_BLOCK))
        scale = pool.std * (0.5 + torch.rand(count, *shape, device=weight.device))
    if fp8 or weights == "bf16":
        return Stack([copy for (copy,) in clones(_copies(weight.nbytes), weight)], scale)
    packed, rounded = (pack_weight(weight), ()) if weights == "packed" else _four_bits(weight, case)
    copies = clones(_copies(packed.nbytes), packed.data, packed.extra)
    return Stack([replace(packed, data=data, extra=extra) for data, extra in copies], rounded=rounded)


def _copies(nbytes: int) -> int:
    return min(64, -(-4 * timing.L2_BYTES // nbytes))


class Layers:
    """Keeps the weights of the last shape, since packing them takes longer than timing them."""

    def __init__(self) -> None:
        self._kept: dict[tuple[LayerShape, str], tuple[Stack, Stack]] = {}

    def of(self, case: ExpertsCase, pool: Pool) -> tuple[Stack, Stack]:
        key, (hidden, inner, _, _) = (case.shape, case.weights), case.shape
        if key not in self._kept:
            self._kept.clear()
            self._kept[key] = (
                _stack(pool, case, 2 * inner, hidden),
                _stack(pool, case, hidden, inner),
            )
        return self._kept[key]


class ExpertsInputs:
    """Each call of a run has logits of its own. Only the first tokens of the last call are checked."""

    def __init__(self, case: ExpertsCase, w13: Stack, w2: Stack, run_us: float = timing.RUN_US) -> None:
        (hidden, _, experts, k), device = case.shape, w13.copies[0].device
        self.case, self.w13, self.w2 = case, w13, w2
        expert_bytes = (w13.copies[0].nbytes + w2.copies[0].nbytes) // experts
        self.count = max(4, timing.run_length(case.flops, expert_bytes * min(experts, case.tokens * k), run_us))
        self.x = torch.randn(case.tokens, hidden, dtype=torch.bfloat16, device=device)
        self.logits = torch.randn(self.count, case.tokens, experts, device=device)
        self.logits += case.skew * torch.randn(self.count, 1, experts, device=device)
        chosen = torch.zeros_like(self.logits[:, 0]).scatter_(1, self.logits.topk(k).indices.flatten(1), 1)
        self.traffic = int(chosen.sum()) * expert_bytes // self.count + 2 * self.x.nbytes

    @property
    def tolerance(self) -> float:
        """The expected output comes from activations that were never rounded to e4m3."""
        return TOLERANCE if self.w13.scale is None else 0.3

    def checked(self, output: Tensor) -> Tensor:
        return output[:_CHECKED_TOKENS]

    def timed(self, layer: Callable[[Tensor, Any, Any], Tensor]) -> timing.Call:
        """`layer` takes the logits, w13 and w2."""
        w13, w2 = self.w13.copies, self.w2.copies
        return lambda index: self.checked(layer(self.logits[index], w13[index % len(w13)], w2[index % len(w2)]))

    def expected(self) -> Tensor:
        routing = reference.route(self.logits[-1, :_CHECKED_TOKENS], self.case.shape.k)
        return reference.experts(self.x[:_CHECKED_TOKENS].float(), self.w13.matrix, self.w2.matrix, *routing)
