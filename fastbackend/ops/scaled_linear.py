"""`scaled_linear` and `scaled_gated_linear`: the GEMMs on e4m3 operands."""

from typing import Any

import torch
from torch import Tensor

from fastbackend.ops import reference
from fastbackend.ops.gemm_choice import config_for_output_blocks
from fastbackend.ops.gemm_config import GemmConfig, Kind, Operands
from fastbackend.ops.invariance import is_batch_invariant
from fastbackend.ops.library import define_op, launch
from fastbackend.ops.linear import gate_of, output_shape, prepare, reference_product
from fastbackend.ops.quantize import Quantized, quantize, scale_argument


def kind_of(x_scale: Tensor, weight_scale: Tensor) -> Kind:
    if weight_scale.dim() == 2 and weight_scale.shape[1] > 1:
        return Kind.E4M3_BLOCKS
    return Kind.E4M3_TOKEN_BLOCKS if x_scale.dim() == 2 and x_scale.shape[1] > 1 else Kind.E4M3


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
    x, result, out, best = prepare(x, weight.shape, gate, kind_of(x_scale, weight_scale), after_gemm, out_dtype, out)
    operands = x, weight, x_scale, weight_scale
    if not launch("scaled_gemm", *operands, bias, gate, constant_weight, out, out_scale, False, *config or best):
        x, weight = reference.dequantize(x, x_scale), reference.dequantize(weight, weight_scale)
        exact = reference_product(x, weight, bias, gate)
        out.copy_(exact if out_scale is None else reference.to_e4m3(exact, out_scale.view(())))
    return result


def _scaled_gemm_into(*arguments: Any) -> None:
    run_scaled_gemm(*arguments)


def _new_output(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    *_, gate, _, _, out_dtype, _ = others
    return x.new_empty(output_shape(x.shape, weight.shape, gate > 0), dtype=out_dtype)


def _check_block_output(x: Tensor, weight: Tensor) -> None:
    if x.dim() != 2 or weight.dim() != 2 or weight.shape[0] % 32:
        raise ValueError(
            "out_block needs x [M, K] and weight [2N, K] with N a multiple of 16, "
            f"got {list(x.shape)} and {list(weight.shape)}"
        )


def _new_blocks(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """Laid out as `quantize` does it."""
    _check_block_output(x, weight)
    m, n = x.shape[0], weight.shape[0] // 2
    scales = x.new_empty(-(-n // reference.SCALE_BLOCK), m, dtype=torch.float32)
    return x.new_empty(m, n, dtype=torch.float8_e4m3fn), scales.T


def run_gemm_to_blocks(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    gate: int,
    constant_weight: bool,
    after_gemm: bool,
    config: GemmConfig | None = None,
) -> tuple[Tensor, Tensor]:
    """One launch where a tile that holds whole blocks is fast enough, and otherwise two. The bits are the same."""
    _check_block_output(x, weight)
    arguments = x, weight, x_scale, weight_scale, None, gate, constant_weight
    operands = Operands(kind_of(x_scale, weight_scale), weight.shape[0], weight.shape[1], is_batch_invariant())
    if config := config or config_for_output_blocks(x.shape[0], operands, x.get_device()):
        values, scales = _new_blocks(x, weight)
        launch("scaled_gemm", *arguments, values, scales, True, *config)
        return values, scales
    values, scales = quantize(run_scaled_gemm(*arguments, after_gemm, torch.bfloat16), block=True)
    return values, scales


_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor x_scale, Tensor weight_scale, Tensor? bias, int gate, bool constant_weight, "
    "bool after_gemm, ScalarType out_dtype, Tensor? out_scale"
)
_scaled_gemm_op = define_op(f"scaled_gemm({_ARGUMENTS}) -> Tensor", run_scaled_gemm, _new_output)
_scaled_gemm_into_op = define_op(f"scaled_gemm_into({_ARGUMENTS}, Tensor(a!) out) -> ()", _scaled_gemm_into)
_gemm_to_blocks_op = define_op(
    "scaled_gemm_to_blocks(Tensor x, Tensor weight, Tensor x_scale, Tensor weight_scale, int gate, "
    "bool constant_weight, bool after_gemm) -> (Tensor, Tensor)",
    run_gemm_to_blocks,
    _new_blocks,
)


def _scales(x: Tensor, x_scale: Tensor | float, weight_scale: Tensor | float) -> tuple[Tensor | None, Tensor | None]:
    return scale_argument(x_scale, x, "x_scale"), scale_argument(weight_scale, x, "weight_scale")


def _call(
    x: Tensor, weight: Tensor, x_scale: Tensor | float, weight_scale: Tensor | float, *others: Any, out: Tensor | None
) -> Tensor:
    arguments = x, weight, *_scales(x, x_scale, weight_scale), *others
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
    out_block: bool = False,
) -> Any:
    """`gated_linear` on the operands of `scaled_linear`.

    With `out_scale` the result is e4m3, as `quantize` would make it with that scale. With `out_block` it is the
    `Quantized` that `quantize(..., block=True)` would make of the bf16 result.
    """
    gate = gate_of(activation)
    if out_block:
        if out is not None or out_scale is not None:
            raise ValueError("out and out_scale must be None if out_block is set")
        scales = _scales(x, x_scale, weight_scale)
        return Quantized(*_gemm_to_blocks_op(x, weight, *scales, gate, constant_weight, after_gemm))
    output = out_dtype if out_scale is None else torch.float8_e4m3fn, scale_argument(out_scale, x, "out_scale")
    return _call(x, weight, x_scale, weight_scale, None, gate, constant_weight, after_gemm, *output, out=out)
