"""Ops that round activations to e4m3: `quantize`, and `quantized_rms_norm`, which does so as it normalizes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbackend.ops import reference
from fastbackend.ops.library import define_op, launch
from fastbackend.ops.norm import NORM_SCHEMA


class Quantized(NamedTuple):
    """Stands for `values` times `scale`."""

    values: Tensor
    scale: Tensor


_FP32 = torch.finfo(torch.float32)


def scale_argument(scale: Tensor | float | None, beside: Tensor, name: str = "scale") -> Tensor | None:
    """A number becomes a tensor, at the cost of a launch."""
    if not isinstance(scale, (int, float)):
        return scale
    if not _FP32.tiny <= scale <= _FP32.max:
        raise ValueError(f"{name} must be positive and finite in fp32, got {scale}")
    return beside.new_full((), scale, dtype=torch.float32)


def cache_scale_arguments(
    k_scale: Tensor | float | None, v_scale: Tensor | float | None, beside: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    return scale_argument(k_scale, beside, "k_scale"), scale_argument(v_scale, beside, "v_scale")


def _new_outputs(x: Tensor, given: Tensor | None, block: bool) -> tuple[Tensor, Tensor]:
    """The scales have no columns if one is given. Theirs is the order in which the GEMM reads them: tokens adjacent."""
    if x.dim() != 2:
        raise ValueError(f"x must have 2 dimensions, got {x.dim()}")
    if block and given is not None:
        raise ValueError("scale must be None if block is set, since each block gets its own")
    columns = 0 if given is not None else -(-x.shape[1] // reference.SCALE_BLOCK) if block else 1
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty((columns, x.shape[0]), dtype=torch.float32).T


def _quantize_on_cpu(x: Tensor, given: Tensor | None, block: bool, values: Tensor, scales: Tensor) -> None:
    rounded, chosen = reference.quantize(x, given, block)
    values.copy_(rounded)
    if given is None:
        scales.copy_(chosen)


def _quantize(x: Tensor, given: Tensor | None, block: bool) -> tuple[Tensor, Tensor]:
    values, scales = _new_outputs(x, given, block)
    if not launch("quantize", x, values, scales if given is None else given, given is not None):
        _quantize_on_cpu(x, given, block, values, scales)
    return values, scales


def _new_norm_outputs(x: Tensor, residual: Tensor | None, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *_new_outputs(x, *others[-2:]), x.new_empty(0 if residual is None else x.shape)


def _quantized_rms_norm(x: Tensor, residual: Tensor | None, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    *norm, given, block = others
    values, scales, total = _new_norm_outputs(x, residual, given, block)
    outputs = values, None if residual is None else total, scales if given is None else given
    if not launch("rms_norm", x, residual, *norm, *outputs, given is not None):
        normed, wide_total = reference.wide_add_rms_norm(x, residual, *norm)
        if residual is not None:
            total.copy_(wide_total)
        _quantize_on_cpu(normed, given, block, values, scales)
    return values, scales, total


_SCALING = "Tensor? scale, bool block"
_quantize_op = define_op(f"quantize(Tensor x, {_SCALING}) -> (Tensor, Tensor)", _quantize, _new_outputs)
_quantized_rms_norm_op = define_op(
    f"quantized_rms_norm(Tensor x, Tensor? residual, {NORM_SCHEMA}, {_SCALING}) -> (Tensor, Tensor, Tensor)",
    _quantized_rms_norm,
    _new_norm_outputs,
)


def quantize(x: Tensor, scale: Tensor | float | None = None, *, block: bool = False) -> Quantized:
    """Round `x` [M, K] to e4m3 for `scaled_linear`.

    With a `scale`, values that are too large for it saturate. Without one each row gets its own, [M, 1], or with
    `block` each 128 columns of a row, [M, ceil(K / 128)].
    """
    given = scale_argument(scale, x)
    values, scales = _quantize_op(x, given, block)
    return Quantized(values, scales if given is None else given)


def quantized_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scale: Tensor | float | None = None,
    *,
    block: bool = False,
    weight_offset: float = 0.0,
    input_weight: Tensor | None = None,
) -> tuple[Quantized, Tensor]:
    """`quantize(rms_norm(x + residual))` with no rounding in between, and `x + residual`. The residual may be None."""
    if residual is None and input_weight is not None:
        raise ValueError("input_weight must be None if residual is")
    given = scale_argument(scale, x)
    values, scales, total = _quantized_rms_norm_op(x, residual, weight, eps, weight_offset, input_weight, given, block)
    return Quantized(values, scales if given is None else given), x if residual is None else total
