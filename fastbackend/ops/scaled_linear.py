"""`scaled_linear` and `scaled_gated_linear`: the GEMMs on e4m3 operands."""

from typing import Any

import torch
from torch import Tensor

from fastbackend.ops import reference
from fastbackend.ops.gemm_config import GemmConfig, Operands
from fastbackend.ops.library import define_op, launch
from fastbackend.ops.linear import gate_of, output_shape, prepare, reference_product
from fastbackend.ops.quantize import scale_argument


def operands_for(*scales: Tensor) -> Operands:
    in_blocks = any(scale.dim() == 2 and scale.shape[1] > 1 for scale in scales)
    return Operands.E4M3_BLOCKS if in_blocks else Operands.E4M3


def run_scaled_gemm(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    gate: int,
    constant_weight: bool,
    after_gemm: bool,
    out_dtype: torch.dtype,
    out_scale: Tensor | None = None,
    out: Tensor | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """The body of both ops. The tuner and the tests pass `config` to run one particular kernel."""
    if out is None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype, got {out_dtype!r}")
    x, result, out, best = prepare(x, weight, gate, operands_for(x_scale, weight_scale), after_gemm, out_dtype, out)
    operands = x, weight, x_scale, weight_scale
    if not launch("scaled_gemm", *operands, bias, gate, constant_weight, out, out_scale, *config or best):
        x, weight = reference.dequantize(x, x_scale), reference.dequantize(weight, weight_scale)
        exact = reference_product(x, weight, bias, gate)
        out.copy_(exact if out_scale is None else reference.to_e4m3(exact, out_scale.view(())))
    return result


def _scaled_gemm_into(*arguments: Any) -> None:
    run_scaled_gemm(*arguments)


def _new_output(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    *_, gate, _, _, out_dtype, _ = others
    return x.new_empty(output_shape(x.shape, weight.shape, gate > 0), dtype=out_dtype)


_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor x_scale, Tensor weight_scale, Tensor? bias, int gate, bool constant_weight, "
    "bool after_gemm, ScalarType out_dtype, Tensor? out_scale"
)
_scaled_gemm_op = define_op(f"scaled_gemm({_ARGUMENTS}) -> Tensor", run_scaled_gemm, _new_output)
_scaled_gemm_into_op = define_op(f"scaled_gemm_into({_ARGUMENTS}, Tensor(a!) out) -> ()", _scaled_gemm_into)


def _call(
    x: Tensor, weight: Tensor, x_scale: Tensor | float, weight_scale: Tensor | float, *others: Any, out: Tensor | None
) -> Tensor:
    arguments = x, weight, scale_argument(x_scale, x), scale_argument(weight_scale, x), *others
    if out is None:
        return _scaled_gemm_op(*arguments)
    _scaled_gemm_into_op(*arguments, out)
    return out


def scaled_linear(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | float,
    weight_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    constant_weight: bool = False,
    after_gemm: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`linear(x * x_scale, weight * weight_scale, bias)` for e4m3 `x` [..., K] and `weight` [N, K].

    A scale is fp32: one value, one for each row, or one for each block, of 1 by 128 in `x` and 128 by 128 in `weight`.
    An `out` takes the place of `out_dtype`.
    """
    return _call(x, weight, x_scale, weight_scale, bias, 0, constant_weight, after_gemm, out_dtype, None, out=out)


def scaled_gated_linear(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | float,
    weight_scale: Tensor | float,
    *,
    activation: str = "silu",
    out_dtype: torch.dtype = torch.bfloat16,
    constant_weight: bool = False,
    after_gemm: bool = True,
    out: Tensor | None = None,
    out_scale: Tensor | float | None = None,
) -> Tensor:
    """`gated_linear` on the operands of `scaled_linear`.

    With `out_scale` the result is e4m3, as `quantize` would make it with that scale.
    """
    output = out_dtype if out_scale is None else torch.float8_e4m3fn, scale_argument(out_scale, x)
    gate = gate_of(activation)
    return _call(x, weight, x_scale, weight_scale, None, gate, constant_weight, after_gemm, *output, out=out)
