"""GEMM cases: ours against cuBLAS, or in FP8 against vLLM's CUTLASS kernels."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbackend.bench import timing
from fastbackend.bench.measure import OURS, TOLERANCE, Contender, Result, measure
from fastbackend.bench.pool import Pool
from fastbackend.bench.shapes import Shape
from fastbackend.ops import reference
from fastbackend.ops.linear import gated_linear, linear
from fastbackend.ops.scaled_linear import scaled_gated_linear, scaled_linear

WEIGHT_STD = 0.02
SHAPES = (Shape(6144, 4096), Shape(4096, 4096), Shape(28672, 4096), Shape(4096, 14336), Shape(28672, 4096, gated=True))
TOKENS = (1, 16, 64, 128, 256, 512, 2048, 8192)
_MOST_SMALL_TOKENS = 128


class GemmCase(NamedTuple):
    m: int
    shape: Shape

    def __str__(self) -> str:
        return f"{self.shape} M={self.m}"

    @property
    def group(self) -> str:
        sign = "<=" if self.m <= _MOST_SMALL_TOKENS else ">"
        return f"{'gated_linear' if self.shape.gated else 'linear'}, M {sign} {_MOST_SMALL_TOKENS}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.shape.n * self.shape.k

    @property
    def traffic(self) -> int:
        return (1 if self.shape.fp8 else 2) * (self.shape.n + self.m) * self.shape.k + 2 * self.m * self.shape.outputs


def gemm_cases(shapes: Iterable[Shape], tokens: Sequence[int] | None = None) -> list[GemmCase]:
    """Every shape at every M. With the default sizes, gated shapes run only at the large ones."""
    cases = [GemmCase(m, shape) for shape in shapes for m in tokens or TOKENS]
    return [case for case in cases if tokens or not case.shape.gated or case.m > _MOST_SMALL_TOKENS]


class GemmInputs:
    """`x`, and a weight of its own for each call of a run. In FP8, `scales` has those of either."""

    def __init__(self, case: GemmCase, pool: Pool, run_us: float = timing.RUN_US) -> None:
        n, k, self.gated, weights = case.shape
        fp8, self.in_blocks = case.shape.fp8, weights == "fp8-block"
        self.weights = pool.copies(timing.run_length(case.flops, case.traffic, run_us), n, k, fp8=fp8).unbind()
        self.x = torch.randn(case.m, k, dtype=torch.bfloat16, device=pool.device)
        self.count = len(self.weights)
        # Tensor cores drop low bits of long e4m3 sums, and a large gate magnifies what they drop from its up.
        self.tolerance = 0.1 if fp8 and self.gated else TOLERANCE
        self.scales: tuple[Tensor, Tensor] | None = None
        if fp8:
            self.x, x_scale = reference.quantize(self.x, block=self.in_blocks)
            shape = (-(-n // reference.SCALE_BLOCK), x_scale.shape[1]) if self.in_blocks else (n, 1)
            # Tokens are adjacent, as the engines' and our own quantizers write them.
            self.scales = x_scale.T.contiguous().T, x_scale.new_empty(shape).uniform_(0.5, 1.5) * pool.std

    def expected(self) -> Tensor:
        x, weight = self.x.float(), self.weights[-1]
        if self.scales:
            x, weight = map(reference.dequantize, (x, weight), self.scales)
        return reference.gated_linear(x, weight) if self.gated else reference.linear(x, weight)


def ours(inputs: GemmInputs) -> Contender:
    ops = (scaled_linear, scaled_gated_linear) if inputs.scales else (linear, gated_linear)
    op: Any = ops[inputs.gated]
    x, weights, scales = inputs.x, inputs.weights, inputs.scales or ()
    return Contender(lambda index: op(x, weights[index], *scales, constant_weight=True), tolerance=inputs.tolerance)


@cache
def _vllm_kernels() -> Any:
    """They are missing from what this returns if vLLM is not installed."""
    # Loading the one library is seconds faster than importing the package.
    if (vllm := find_spec("vllm")) and vllm.origin:
        with suppress(OSError):
            torch.ops.load_library(str(Path(vllm.origin).with_name("_C_stable_libtorch.abi3.so")))
    return torch.ops._C


@cache
def _silu_and_mul() -> Callable[[Tensor], Tensor]:
    """SiLU-mul as a single kernel: vLLM's if it is installed, and otherwise one that torch compiles."""

    def plain(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return F.silu(gate) * up

    def with_vllm(both: Tensor) -> Tensor:
        out = both.new_empty(len(both), both.shape[1] // 2)
        torch.ops._C.silu_and_mul(out, both)
        return out

    return with_vllm if hasattr(_vllm_kernels(), "silu_and_mul") else torch.compile(plain)


def _cutlass(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(weight), dtype=torch.bfloat16)
    _vllm_kernels().cutlass_scaled_mm(out, x, weight.T, x_scale, weight_scale, None)
    return out


def peer(inputs: GemmInputs) -> Contender:
    multiply: Any = _cutlass if inputs.scales else F.linear
    x, weights, scales = inputs.x, inputs.weights, inputs.scales or ()
    if inputs.scales and inputs.in_blocks:
        scales = inputs.scales[0], inputs.scales[1].T
    if inputs.gated:
        activate = _silu_and_mul()
        return Contender(lambda index: activate(multiply(x, weights[index], *scales)), tolerance=inputs.tolerance)
    return Contender(lambda index: multiply(x, weights[index], *scales))


def bench_gemm(case: GemmCase, pool: Pool) -> Result:
    inputs = GemmInputs(case, pool)
    makers = {OURS: lambda: ours(inputs), "cutlass" if case.shape.fp8 else "cublas": lambda: peer(inputs)}
    return Result(case.group, str(case), case.flops, case.traffic, measure(inputs, makers))
