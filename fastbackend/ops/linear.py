"""`linear` and `gated_linear`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Size, Tensor

from fastbackend.ops import reference
from fastbackend.ops.gemm_choice import best_config
from fastbackend.ops.gemm_config import GemmConfig, Kind, Operands
from fastbackend.ops.invariance import is_batch_invariant
from fastbackend.ops.library import define_op, launch
from fastbackend.ops.packed.layout import Layout
from fastbackend.ops.packed.weight import PackedWeight

# The library's `gate` is 0 for a plain product, and otherwise counts these from 1.
ACTIVATIONS = "silu", "gelu_tanh"


def gate_of(activation: str) -> int:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be {' or '.join(map(repr, ACTIVATIONS))}, got {activation!r}")
    return ACTIVATIONS.index(activation) + 1


def reference_product(x: Tensor, weight: Tensor, bias: Tensor | None, gate: int) -> Tensor:
    return reference.gated_linear(x, weight, ACTIVATIONS[gate - 1]) if gate else reference.linear(x, weight, bias)


def output_shape(x_shape: Size, weight_shape: tuple[int, ...], gated: bool) -> tuple[int, ...]:
    if len(x_shape) < 1 or len(weight_shape) != 2:
        raise ValueError(f"x must be [..., K] and weight [N, K], got {list(x_shape)} and {list(weight_shape)}")
    return (*x_shape[:-1], weight_shape[0] // 2 if gated else weight_shape[0])


@lru_cache(maxsize=1 << 16)
def _shape_and_config(
    x_shape: Size, weight_shape: tuple[int, ...], gated: bool, kind: int, device: int, invariant: bool, after_gemm: bool
) -> tuple[tuple[int, ...], GemmConfig]:
    """The output's shape comes with the config, so that a repeated call costs the host one lookup."""
    shape = output_shape(x_shape, weight_shape, gated)
    n, k = weight_shape
    return shape, best_config(x_shape[:-1].numel(), Operands(Kind(kind), n, k, invariant), gated, device, after_gemm)


def _as_matrices(x: Tensor, out: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    if out.shape != shape:
        raise ValueError(f"out must have shape {list(shape)}, got {list(out.shape)}")
    m = x.shape[:-1].numel()
    try:
        return x.reshape(m, x.shape[-1]), out.view(m, shape[-1])
    except RuntimeError:
        raise ValueError(f"out must have evenly spaced rows, got strides {list(out.stride())}") from None


def prepare(
    x: Tensor,
    weight_shape: tuple[int, ...],
    gate: int,
    kind: int,
    after_gemm: bool,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, GemmConfig]:
    """`x` as a matrix, the output as it is returned and as a matrix, and the config to use."""
    shape, config = _shape_and_config(
        x.shape, weight_shape, gate > 0, kind, x.get_device(), is_batch_invariant(), after_gemm
    )
    if out is None:
        out = x.new_empty(*shape, dtype=out_dtype)  # torch parses loose sizes faster than a tuple
    result = out
    if len(shape) != 2:
        x, out = _as_matrices(x, out, shape)
    return x, result, out, config


def _run_packed(
    x: Tensor,
    data: Tensor,
    extra: Tensor,
    layout: Sequence[int],
    bias: Tensor | None,
    gate: int,
    constant_weight: bool,
    after_gemm: bool,
    out: Tensor | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    kind, n, k, span, fp16 = layout
    x, result, out, best = prepare(x, (n, k), gate, kind, after_gemm, None, out)
    if not launch("packed_gemm", x, data, extra, *layout, bias, gate, constant_weight, out, *config or best):
        weight = PackedWeight(data, extra, Layout(kind, n, k, span, bool(fp16))).unpack(x.dtype)
        out.copy_(reference_product(x, weight, bias, gate))
    return result


def run_gemm(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None,
    gate: int,
    constant_weight: bool,
    after_gemm: bool = True,
    out: Tensor | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """The body of both ops. The tuner and the tests pass `config` to run one particular kernel."""
    if isinstance(weight, PackedWeight):
        if not weight.is_plain:
            operands = x, weight.data, weight.extra, weight.layout, bias
            return _run_packed(*operands, gate, constant_weight, after_gemm, out, config)
        weight = weight.data
    x, result, out, best = prepare(x, weight.shape, gate, Kind.SIXTEEN_BITS, after_gemm, None, out)
    if not launch("gemm", x, weight, bias, gate, constant_weight, out, *config or best):
        out.copy_(reference_product(x, weight, bias, gate))
    return result


def _gemm_into(*arguments: Any) -> None:
    run_gemm(*arguments)


def _new_output(x: Tensor, weight: Tensor, bias: Tensor | None, gate: int, *hints: bool) -> Tensor:
    return x.new_empty(output_shape(x.shape, weight.shape, gate > 0))


def _packed_into(*arguments: Any) -> None:
    _run_packed(*arguments)


def _new_packed_output(
    x: Tensor, data: Tensor, extra: Tensor, layout: Sequence[int], bias: Tensor | None, gate: int, *hints: bool
) -> Tensor:
    return x.new_empty(output_shape(x.shape, (layout[1], layout[2]), gate > 0))


_OPTIONS = "Tensor? bias, int gate, bool constant_weight, bool after_gemm"
_ARGUMENTS = f"Tensor x, Tensor weight, {_OPTIONS}"
_PACKED_ARGUMENTS = f"Tensor x, Tensor data, Tensor extra, int[] layout, {_OPTIONS}"
_gemm_op = define_op(f"gemm({_ARGUMENTS}) -> Tensor", run_gemm, _new_output)
_gemm_into_op = define_op(f"gemm_into({_ARGUMENTS}, Tensor(a!) out) -> ()", _gemm_into)
_packed_op = define_op(f"packed_gemm({_PACKED_ARGUMENTS}) -> Tensor", _run_packed, _new_packed_output)
_packed_into_op = define_op(f"packed_gemm_into({_PACKED_ARGUMENTS}, Tensor(a!) out) -> ()", _packed_into)


def _product(x: Tensor, weight: Tensor | PackedWeight, out: Tensor | None, *options: Any) -> Tensor:
    operands: tuple[Any, ...]
    if not isinstance(weight, PackedWeight):
        new, into, operands = _gemm_op, _gemm_into_op, (weight,)
    elif weight.experts is not None:
        raise ValueError(f"weight must be [N, K], got the experts {list(weight.shape)}")
    elif weight.is_plain:
        new, into, operands = _gemm_op, _gemm_into_op, (weight.data,)
    else:
        kind, n, k, span, fp16 = weight.layout
        new, into, operands = _packed_op, _packed_into_op, (weight.data, weight.extra, [kind, n, k, span, int(fp16)])
    if out is None:
        return new(x, *operands, *options)
    into(x, *operands, *options, out)
    return out


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    constant_weight: bool = False,
    after_gemm: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + bias` for `x` [..., K] and `weight` [N, K], as `torch.nn.functional.linear`.

    `constant_weight` promises that no kernel in flight writes the weight, so that loading it can start while the
    previous kernel is still running. `after_gemm=False` says that this is a norm, attention or the like, under which
    more of the weight can arrive. It changes the speed and never the bits.
    """
    return _product(x, weight, out, bias, 0, constant_weight, after_gemm)


def gated_linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    *,
    activation: str = "silu",
    constant_weight: bool = False,
    after_gemm: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x @ gate.T) * (x @ up.T)`, where `weight` [2N, K] holds the rows of `gate` and then those of `up`.

    N must be a multiple of 8. The activation is "silu" or "gelu_tanh".
    """
    return _product(x, weight, out, None, gate_of(activation), constant_weight, after_gemm)
