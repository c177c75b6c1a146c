"""`linear` and `gated_linear`."""

from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Size, Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from fastbackend.ops import reference
from fastbackend.ops.gemm_choice import best_configs
from fastbackend.ops.gemm_config import GemmConfig, Operands
from fastbackend.ops.invariance import is_batch_invariant
from fastbackend.ops.library import define_op, last_launch, launch


def output_shape(x_shape: Size, weight_shape: Size, gated: bool) -> tuple[int, ...]:
    if len(x_shape) < 1 or len(weight_shape) != 2:
        raise ValueError(f"x must be [..., K] and weight [N, K], got {list(x_shape)} and {list(weight_shape)}")
    return (*x_shape[:-1], weight_shape[0] // 2 if gated else weight_shape[0])


@lru_cache(maxsize=1 << 16)
def _layout_and_configs(
    x_shape: Size, weight_shape: Size, gated: bool, operands: Operands, device: int, invariant: bool
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[GemmConfig, GemmConfig]]:
    """A new output's shape and strides come with the configs, so that a repeated call costs the host one lookup."""
    shape = output_shape(x_shape, weight_shape, gated)
    n, k = weight_shape
    strides = tuple(prod(shape[after:]) for after in range(1, len(shape) + 1))
    return shape, strides, best_configs(x_shape[:-1].numel(), n, k, gated, operands, device, invariant)


def _as_matrices(x: Tensor, out: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    if out.shape != shape:
        raise ValueError(f"out must have shape {list(shape)}, got {list(out.shape)}")
    m = x.shape[:-1].numel()
    try:
        return x.reshape(m, x.shape[-1]), out.view(m, shape[-1])
    except RuntimeError:
        raise ValueError(f"out must have evenly spaced rows, got strides {list(out.stride())}") from None


def prepare(
    x: Tensor, weight: Tensor, gated: bool, operands: Operands, out_dtype: torch.dtype | None, out: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, GemmConfig]:
    """`x` as a matrix, the output as it is returned and as a matrix, and the config to use."""
    device = x.get_device()
    shape, strides, configs = _layout_and_configs(x.shape, weight.shape, gated, operands, device, is_batch_invariant())
    if out is None and device >= 0 and device == torch._C._cuda_getDevice():
        out = _empty_strided_cuda(shape, strides, out_dtype or x.dtype)  # Inductor's allocator, in half the time
    elif out is None:
        out = x.new_empty(shape, dtype=out_dtype)
    result = out
    if len(shape) != 2:
        x, out = _as_matrices(x, out, shape)
    return x, result, out, configs[not last_launch().endswith("gemm")]


def run_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gated: bool,
    constant_weight: bool,
    out: Tensor | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """The body of both ops. The tuner and the tests pass `config` to run one particular kernel."""
    x, result, out, best = prepare(x, weight, gated, Operands.SIXTEEN_BITS, None, out)
    if not launch("gemm", x, weight, bias, gated, constant_weight, out, *config or best):
        out.copy_(reference.gated_linear(x, weight) if gated else reference.linear(x, weight, bias))
    return result


def _gemm_into(*arguments: Any) -> None:
    run_gemm(*arguments)


def _new_output(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, constant_weight: bool) -> Tensor:
    return x.new_empty(output_shape(x.shape, weight.shape, gated))


_ARGUMENTS = "Tensor x, Tensor weight, Tensor? bias, bool gated, bool constant_weight"
_gemm_op = define_op(f"gemm({_ARGUMENTS}) -> Tensor", run_gemm, _new_output)
_gemm_into_op = define_op(f"gemm_into({_ARGUMENTS}, Tensor(a!) out) -> ()", _gemm_into)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, constant_weight: bool = False, out: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias` for `x` [..., K] and `weight` [N, K], as `torch.nn.functional.linear`.

    `constant_weight` promises that no kernel in flight writes the weight, so that loading it can start while the
    previous kernel is still running.
    """
    if out is None:
        return _gemm_op(x, weight, bias, False, constant_weight)
    _gemm_into_op(x, weight, bias, False, constant_weight, out)
    return out


def gated_linear(x: Tensor, weight: Tensor, *, constant_weight: bool = False, out: Tensor | None = None) -> Tensor:
    """`silu(x @ gate.T) * (x @ up.T)`, where `weight` [2N, K] holds the rows of `gate` and then those of `up`.

    N must be a multiple of 8.
    """
    if out is None:
        return _gemm_op(x, weight, None, True, constant_weight)
    _gemm_into_op(x, weight, None, True, constant_weight, out)
    return out
