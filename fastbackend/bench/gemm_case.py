"""What a timed GEMM multiplies."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from fastbackend.bench.quantized import MXFP4_GROUP, NVFP4_GROUP
from fastbackend.bench.shapes import Shape

SHAPES = (Shape(6144, 4096), Shape(4096, 4096), Shape(28672, 4096), Shape(4096, 14336), Shape(28672, 4096, gated=True))
TOKENS = (1, 16, 64, 128, 256, 512, 2048, 8192)
NARROW_TOKENS = (1, 16, 64, 256, 4096)
WHOLE_ROW = -1  # as a group's size


class Variant(NamedTuple):
    """What changes a product's speed, but not its place in a tuning table."""

    group_size: int | None = None  # of 4-bit weights; None is 128 for INT4, and NVFP4's for FP4
    escapes: float = 0  # the share of a packed weight's values that are moved out of their row's range
    fp16: bool = False
    bias: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.fp16 else torch.bfloat16

    def group_of(self, shape: Shape) -> int:
        if self.group_size is None:
            return NVFP4_GROUP if shape.weights == "fp4" else 128
        return shape.k if self.group_size == WHOLE_ROW else self.group_size

    def check(self, shape: Shape) -> None:
        if self.escapes and shape.weights != "packed":
            raise ValueError(f"--escapes is for packed weights, not {shape.weights}")
        if self.fp16 and (shape.fp8 or shape.weights == "packed"):
            raise ValueError(f"--fp16 is for 16-bit and 4-bit weights, not {shape.weights}")
        if not shape.four_bits:
            if self.group_size is not None:
                raise ValueError(f"--group-size is for 4-bit weights, not {shape.weights}")
            return
        size = self.group_of(shape)
        if shape.weights == "fp4" and size not in (NVFP4_GROUP, MXFP4_GROUP):
            raise ValueError(f"--group-size must be {NVFP4_GROUP} (NVFP4) or {MXFP4_GROUP} (MXFP4) for fp4, got {size}")
        if shape.weights != "fp4" and size not in (32, 64, shape.k) and size % 128:
            raise ValueError(f"--group-size must be 32, 64, a multiple of 128 or row for {shape.weights}, got {size}")
        if shape.k % size or shape.k % 32:
            raise ValueError(f"{shape}: K must be a multiple of 32 and of the group size, {size}")


class GemmCase(NamedTuple):
    m: int
    shape: Shape
    variant: Variant = Variant()

    def __str__(self) -> str:
        group_size, escapes, fp16, bias = self.variant
        group = group_size and f"g={'row' if group_size == WHOLE_ROW else group_size}"
        words = self.shape, group, escapes and f"escapes={escapes:g}", fp16 and "fp16", bias and "bias", f"M={self.m}"
        return " ".join(str(word) for word in words if word)

    @property
    def most_small_tokens(self) -> int:
        """Up to here, reading the weight takes longer than multiplying by it."""
        return 64 if self.shape.narrow else 128

    @property
    def group(self) -> str:
        sign = "<=" if self.m <= self.most_small_tokens else ">"
        return f"{'gated_linear' if self.shape.gated else 'linear'}, M {sign} {self.most_small_tokens}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.shape.n * self.shape.k

    def traffic(self, weight_bytes: int) -> int:
        return weight_bytes + self.m * ((1 if self.shape.fp8 else 2) * self.shape.k + 2 * self.shape.outputs)


def gemm_cases(weights: Iterable[tuple[Shape, Variant]], tokens: Sequence[int] | None = None) -> list[GemmCase]:
    """Every weight at every M. With the default sizes, gated shapes run only at the large ones."""
    cases = [
        GemmCase(m, shape, variant._replace(bias=False) if shape.gated else variant)
        for shape, variant in weights
        for m in tokens or (NARROW_TOKENS if shape.narrow else TOKENS)
    ]
    return [case for case in cases if tokens or not case.shape.gated or case.m > case.most_small_tokens]
