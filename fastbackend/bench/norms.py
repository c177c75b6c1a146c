"""Times RMSNorm, quantization or both: ours beside vLLM's CUDA kernels.

A server's norm reads what the kernel before has just written, so all calls of a run share their inputs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastbackend import add_rms_norm, quantize, quantized_rms_norm, rms_norm
from fastbackend.bench import timing
from fastbackend.bench.measure import OURS, TOLERANCE, Contender, Result, measure
from fastbackend.bench.pool import Pool
from fastbackend.bench.vllm_library import vllm_kernels
from fastbackend.ops import reference

SCALINGS = "static", "row", "block"
EPS = 1e-6
STATIC_SCALE = 1 / 32
E4M3_TOLERANCE = 0.08  # It has 3 bits after the point.

Outputs = tuple[Tensor, Tensor | None, Tensor]  # the values, their scales, and the residual


class NormCase(NamedTuple):
    tokens: int
    width: int
    normalizes: bool
    adds: bool  # a residual
    scaling: str | None  # of an e4m3 output

    @property
    def op(self) -> str:
        if self.scaling:
            return "quantized_rms_norm" if self.normalizes else "quantize"
        return "add_rms_norm" if self.adds else "rms_norm"

    @property
    def traffic(self) -> int:
        return self.tokens * self.width * (2 + (1 if self.scaling else 2) + 4 * self.adds)

    def __str__(self) -> str:
        return f"{self.op} {self.tokens}x{self.width}" + (f" {self.scaling}" if self.scaling else "")


class NormInputs:
    def __init__(self, case: NormCase, device: str, run_us: float) -> None:
        self.case, self.count = case, timing.run_length(0, case.traffic, run_us)
        self.x, self.residual = torch.randn(2, case.tokens, case.width, dtype=torch.bfloat16, device=device)
        self.weight = self.x.new_empty(case.width).uniform_(0.5, 1.5)
        self.scale = torch.full((1,), STATIC_SCALE, device=device) if case.scaling == "static" else None

    def expected(self) -> Tensor:
        total = self.x.float() + self.residual * self.case.adds
        out = reference.rms_norm(total, self.weight, EPS) if self.case.normalizes else total
        return torch.cat([out, total if self.case.adds else self.residual])

    def contender(self, run: Callable[[Tensor, Tensor], Outputs]) -> Contender:
        """`run` takes `x` and the residual, and may overwrite both."""

        def afresh() -> Tensor:
            values, scales, residual = run(self.x.clone(), self.residual.clone())
            return torch.cat([values.float() if scales is None else reference.dequantize(values, scales), residual])

        own = self.x.clone(), self.residual.clone()
        return Contender(
            lambda _: run(*own), tolerance=E4M3_TOLERANCE if self.case.scaling else TOLERANCE, afresh=afresh
        )


def _ours(inputs: NormInputs, x: Tensor, residual: Tensor) -> Outputs:
    case, weight, block = inputs.case, inputs.weight, inputs.case.scaling == "block"
    if not case.normalizes:
        return *quantize(x, inputs.scale, block=block), residual
    if case.scaling:
        quantized, total = quantized_rms_norm(x, residual, weight, EPS, inputs.scale, block=block)
        return *quantized, total
    if not case.adds:
        return rms_norm(x, weight, EPS), None, residual
    out, total = add_rms_norm(x, residual, weight, EPS, in_place=True)  # as the plugins do in the place of that kernel
    return out, None, total


def _vllm(inputs: NormInputs, x: Tensor, residual: Tensor) -> Outputs:
    case, weight, kernels, block = inputs.case, inputs.weight, vllm_kernels(), reference.SCALE_BLOCK
    if case.op == "add_rms_norm":
        kernels.fused_add_rms_norm(x, residual, weight, EPS)
        return x, None, residual
    if case.op == "rms_norm":
        kernels.rms_norm(out := torch.empty_like(x), x, weight, EPS)
        return out, None, residual
    out, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), inputs.scale
    if case.scaling == "row":
        scales = x.new_empty(len(x), 1, dtype=torch.float32)
    elif case.scaling == "block":
        scales = x.new_empty(case.width // block, len(x), dtype=torch.float32).T
    match case.normalizes, case.scaling:
        case False, "static":
            kernels.static_scaled_fp8_quant(out, x, scales, None)
        case False, "row":
            kernels.dynamic_per_token_scaled_fp8_quant(out, x, scales, None)
        case False, "block":
            kernels.per_token_group_fp8_quant(x, out, scales, block, 1e-10, -448.0, 448.0, False, True, False)
        case True, "static":
            kernels.fused_add_rms_norm_static_fp8_quant(out, x, residual, weight, scales, EPS)
        case True, "row":
            kernels.rms_norm_dynamic_per_token_quant(out, x, weight, scales, EPS, None, residual)
        case True, "block":
            kernels.rms_norm_per_block_quant(out, x, weight, scales, EPS, None, residual, block, True)
    return out, scales, residual


_CONTENDERS = {OURS: _ours, "vllm": _vllm}


def bench_norm(case: NormCase, pool: Pool, peers: Sequence[str], effort: timing.Effort) -> Result:
    inputs = NormInputs(case, pool.device, effort.run_us)
    makers = {name: partial(inputs.contender, partial(_CONTENDERS[name], inputs)) for name in (OURS, *peers)}
    return Result(case.op, str(case), 0, case.traffic, measure(inputs, makers, effort))
