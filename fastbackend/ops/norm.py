"""RMSNorm, alone and fused with the residual add."""

from typing import Any

from torch import Tensor

from fastbackend.ops import reference
from fastbackend.ops.library import define_op, launch

NORM_SCHEMA = "Tensor weight, float eps, float weight_offset, Tensor? input_weight"


def _new_normed(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape)


def _new_normed_and_sum(x: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _rms_norm(x: Tensor, *norm: Any) -> Tensor:
    out = _new_normed(x)
    if not launch("rms_norm", x, None, *norm, None, out, None, None, False):
        out.copy_(reference.rms_norm(x, *norm))
    return out


def _add_into(out: Tensor, total: Tensor, x: Tensor, *others: Any) -> None:
    if not launch("rms_norm", x, *others, out, total, None, False):
        for target, value in zip((out, total), reference.wide_add_rms_norm(x, *others), strict=True):
            target.copy_(value)


def _add_rms_norm(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    outputs = _new_normed_and_sum(x)
    _add_into(*outputs, x, *others)
    return outputs


def _add_rms_norm_in_place(x: Tensor, residual: Tensor, *norm: Any) -> None:
    _add_into(x, residual, x, residual, *norm)


_rms_norm_op = define_op(
    "rms_norm(Tensor x, Tensor weight, float eps, float weight_offset) -> Tensor", _rms_norm, _new_normed
)
_add_rms_norm_op = define_op(
    f"add_rms_norm(Tensor x, Tensor residual, {NORM_SCHEMA}) -> (Tensor, Tensor)", _add_rms_norm, _new_normed_and_sum
)
_add_rms_norm_in_place_op = define_op(
    f"add_rms_norm_in_place(Tensor(a!) x, Tensor(b!) residual, {NORM_SCHEMA}) -> ()", _add_rms_norm_in_place
)


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, weight_offset: float = 0.0) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * (weight + weight_offset)` over each row of `x` [tokens, hidden]."""
    return _rms_norm_op(x, weight, eps, weight_offset)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    *,
    weight_offset: float = 0.0,
    input_weight: Tensor | None = None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and `x + residual`, as two new tensors, or `in_place` of `x` and `residual`.

    With `input_weight`, `x` is first replaced by its own `rms_norm` with that weight.
    """
    if in_place:
        _add_rms_norm_in_place_op(x, residual, weight, eps, weight_offset, input_weight)
        return x, residual
    return _add_rms_norm_op(x, residual, weight, eps, weight_offset, input_weight)
