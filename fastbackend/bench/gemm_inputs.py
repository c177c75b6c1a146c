"""The tensors of a timed GEMM."""

from dataclasses import replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from fastbackend import PackedWeight, pack_weight
from fastbackend.bench import timing
from fastbackend.bench.gemm_case import GemmCase, Variant
from fastbackend.bench.measure import TOLERANCE
from fastbackend.bench.pool import Pool, clones
from fastbackend.bench.quantized import Fp4, Int4
from fastbackend.bench.shapes import Shape
from fastbackend.ops import reference

WEIGHT_STD = 0.02


class NarrowWeight:
    """A normal matrix, and the same in the shape's format."""

    def __init__(self, shape: Shape, variant: Variant, pool: Pool) -> None:
        self.plain, self.dtype = pool.copies(1, shape.n, shape.k)[0], variant.dtype
        self.quantized: Int4 | Fp4 | None = None
        if shape.weights == "fp4":
            self.quantized = Fp4.of(self.plain, variant.group_of(shape), self.dtype)
        elif shape.four_bits:
            self.quantized = Int4.of(self.plain, variant.group_of(shape), shape.weights == "int4-zeros", self.dtype)
        elif variant.escapes:
            rare = torch.rand(self.plain.shape, device=pool.device) < variant.escapes
            self.plain = torch.where(rare, self.plain * 2.0**-24, self.plain)
        self.packed = self.quantized.pack() if self.quantized else pack_weight(self.plain)

    @cached_property
    def usual_int4(self) -> Int4:
        """The yardstick for a 4-bit format that a peer lacks."""
        k = self.plain.shape[1]
        return Int4.of(self.plain, next(size for size in (128, 64, k) if k % size == 0), False, self.dtype)

    @cached_property
    def packed_usual_int4(self) -> PackedWeight:
        return self.usual_int4.pack()


# Cases come shape by shape, so each is packed once.
narrow_weight = lru_cache(maxsize=1)(NarrowWeight)


def packed_clones(weight: PackedWeight, count: int) -> list[PackedWeight]:
    return [replace(weight, data=data, extra=extra) for data, extra in clones(count, weight.data, weight.extra)]


class GemmInputs:
    """`x`, and a weight of its own for each call of a run. In FP8, `scales` has those of either."""

    def __init__(self, case: GemmCase, pool: Pool, run_us: float = timing.RUN_US) -> None:
        shape, variant = case.shape, case.variant
        n, k, self.gated, _ = shape
        self.in_blocks = shape.weights == "fp8-block"
        self.narrow = narrow_weight(shape, variant, pool) if shape.narrow else None
        plain_bytes = n * k * (1 if shape.fp8 else 2)
        self.traffic = case.traffic(self.narrow.packed.nbytes if self.narrow else plain_bytes)
        most = timing.run_length(case.flops, self.traffic, run_us)
        self.weights: list[Tensor] | list[PackedWeight]
        if self.narrow:
            self.weights = packed_clones(self.narrow.packed, min(most, pool.room(self.narrow.packed.nbytes)))
        else:
            copies = pool.copies(most, n, k, fp8=shape.fp8)
            self.weights = list(copies.half() if variant.fp16 else copies)
        self.count = len(self.weights)
        self.x = torch.randn(case.m, k, dtype=variant.dtype, device=pool.device)
        self.bias = torch.randn(n, dtype=variant.dtype, device=pool.device) if variant.bias else None
        # A large gate magnifies its up's error: the low bits that tensor cores drop from long e4m3 sums, or the
        # rounding of dequantized weights.
        self.tolerance = 0.1 if self.gated and (shape.fp8 or shape.four_bits) else TOLERANCE
        self.scales: tuple[Tensor, Tensor] | None = None
        if shape.fp8:
            self.x, x_scale = reference.quantize(self.x, block=self.in_blocks)
            size = (-(-n // reference.SCALE_BLOCK), x_scale.shape[1]) if self.in_blocks else (n, 1)
            # Tokens are adjacent, as the engines' and our own quantizers write them.
            self.scales = x_scale.T.contiguous().T, x_scale.new_empty(size).uniform_(0.5, 1.5) * pool.std

    @cached_property
    def plain_weights(self) -> list[Tensor]:
        """As many again, unpacked."""
        if self.narrow:
            return [weight for (weight,) in clones(self.count, self.narrow.plain)]
        return [weight for weight in self.weights if isinstance(weight, Tensor)]

    def product(self, weight: Tensor) -> Tensor:
        x = self.x.float()
        if self.scales:
            x, weight = map(reference.dequantize, (x, weight), self.scales)
        return reference.gated_linear(x, weight) if self.gated else reference.linear(x, weight, self.bias)

    def expected(self) -> Tensor:
        if not self.narrow:
            return self.product(self.plain_weights[-1])
        return self.product(self.narrow.quantized.values() if self.narrow.quantized else self.narrow.plain)
