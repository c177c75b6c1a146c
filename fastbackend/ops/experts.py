"""`experts`: a mixture-of-experts layer, from the routing to the summed output."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Size, Tensor

from fastbackend.ops import reference
from fastbackend.ops.experts_config import ExpertsConfig, choose, skips_sort
from fastbackend.ops.gemm_config import Kind, Operands
from fastbackend.ops.library import define_op, entry_point, launch
from fastbackend.ops.packed.layout import Layout
from fastbackend.ops.packed.weight import PackedWeight
from fastbackend.ops.tuning import lookup_experts

ACTIVATIONS = "silu", "gelu_tanh", "swigluoai"


def operands_of(kind: int, n: int, k: int, scale_shape: Size | None) -> Operands:
    """Of one expert. Its tokens are always rounded in blocks, and one scale for all is a block's too."""
    if scale_shape is not None:
        kind = Kind.E4M3_TOKEN_BLOCKS if scale_shape[1:2] == (n,) else Kind.E4M3_BLOCKS
    return Operands(Kind(kind), n, k, False)


@lru_cache(maxsize=1 << 14)
def _plan(
    ids_shape: Size,
    hidden: int,
    all_experts: int,
    layer: tuple[int, ...],
    w13_scale: Size | None,
    w2_scale: Size | None,
    device: int,
) -> tuple[int, ExpertsConfig]:
    """The workspace's bytes and the config. What the library will refuse, or leave to the CPU, needs neither."""
    w13_kind, _, w2_kind, _, count, inner = layer
    if device < 0 or len(ids_shape) != 2 or 0 in (*ids_shape, hidden, all_experts, count, inner):
        return 0, ExpertsConfig(16, 128, 1, False, 128, 1, False)
    up, down = operands_of(w13_kind, 2 * inner, hidden, w13_scale), operands_of(w2_kind, hidden, inner, w2_scale)
    pairs = max(1, ids_shape.numel() * count // all_experts)
    gpu = torch.cuda.get_device_properties(device)
    unsorted = skips_sort(ids_shape[0], ids_shape[1], count, all_experts, up, down)
    config = lookup_experts(gpu.name, pairs, count, up, down) or choose(
        pairs, count, up, down, gpu.multi_processor_count, unsorted=unsorted
    )
    return entry_point("experts_workspace_bytes")(*ids_shape, count, hidden, inner, w13_scale is not None), config


def _matrices(
    data: Tensor, extra: Tensor | None, scale: Tensor | None, layout: Layout, count: int, dtype: torch.dtype
) -> reference.Stack:
    """For the CPU, one expert at a time."""
    if extra is not None:
        return lambda expert: PackedWeight(data, extra, layout, count).unpack(dtype, expert=expert)
    if scale is None:
        return data.__getitem__
    return lambda expert: reference.dequantize(data[expert], scale if scale.numel() == 1 else scale[expert])


def run_experts(
    x: Tensor,
    w13: Tensor,
    w13_extra: Tensor | None,
    w13_scale: Tensor | None,
    w13_bias: Tensor | None,
    w2: Tensor,
    w2_extra: Tensor | None,
    w2_scale: Tensor | None,
    w2_bias: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    activation: int,
    weight_input: bool,
    constant_weight: bool,
    layer: Sequence[int],
    out: Tensor | None = None,
    config: ExpertsConfig | None = None,
) -> Tensor:
    """The body of both ops, given what `op_arguments` returns. Tests pass `config` to run particular kernels."""
    w13_kind, w13_span, w2_kind, w2_span, count, inner, fp16 = layer
    layer, hidden = tuple(layer[:6]), x.shape[1]
    all_experts = count if expert_map is None else expert_map.numel()
    scale_shapes = (None if scale is None else scale.shape for scale in (w13_scale, w2_scale))
    size, best = _plan(ids.shape, hidden, all_experts, layer, *scale_shapes, x.get_device())
    if out is None:
        out = x.new_empty(x.shape)
    stacks = w13, w13_extra, w13_scale, w13_bias, w2, w2_extra, w2_scale, w2_bias
    options = expert_map, activation, weight_input, constant_weight
    workspace = x.new_empty(size, dtype=torch.uint8)
    if not launch("experts", x, *stacks, weights, ids, *options, out, workspace, *layer, *config or best):
        up = _matrices(
            w13, w13_extra, w13_scale, Layout(w13_kind, count * 2 * inner, hidden, w13_span, bool(fp16)), count, x.dtype
        )
        down = _matrices(
            w2, w2_extra, w2_scale, Layout(w2_kind, count * hidden, inner, w2_span, bool(fp16)), count, x.dtype
        )
        local = reference.local_ids(ids, count, expert_map)
        settings = ACTIVATIONS[activation], w13_bias, w2_bias, weight_input, w13_scale is not None
        out.copy_(reference.experts(x, up, down, weights, local, *settings))
    return out


def _experts_into(*arguments: Any) -> None:
    run_experts(*arguments)


def _new_output(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


_ARGUMENTS = (
    "Tensor x, Tensor w13, Tensor? w13_extra, Tensor? w13_scale, Tensor? w13_bias, "
    "Tensor w2, Tensor? w2_extra, Tensor? w2_scale, Tensor? w2_bias, Tensor weights, Tensor ids, Tensor? expert_map, "
    "int activation, bool weight_input, bool constant_weight, int[] layer"
)
_experts_op = define_op(f"experts({_ARGUMENTS}) -> Tensor", run_experts, _new_output)
_experts_into_op = define_op(f"experts_into({_ARGUMENTS}, Tensor(a!) out) -> ()", _experts_into)


def _parts(name: str, weight: Tensor | PackedWeight, x: Tensor) -> tuple[Tensor, Tensor | None, int, int]:
    """Its two tensors, kind and span."""
    if not isinstance(weight, PackedWeight):
        return weight, None, 0, 0
    if weight.is_plain:
        return weight.data, None, 0, 0
    if x.dtype != weight.dtype and (x.is_cuda or x.dtype != torch.float32):
        raise ValueError(f"x must be {weight.dtype}, for which {name} was packed, got {x.dtype}")
    return weight.data, weight.extra, weight.layout.kind, weight.layout.span


def op_arguments(
    x: Tensor,
    w13: Tensor | PackedWeight,
    w2: Tensor | PackedWeight,
    weights: Tensor,
    ids: Tensor,
    activation: str = "silu",
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    weight_input: bool = False,
    constant_weight: bool = False,
) -> tuple[Any, ...]:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, got {activation!r}")
    w13_shape, w2_shape = w13.shape, w2.shape
    if x.dim() != 2:
        raise ValueError(f"x must be [tokens, H], got {list(x.shape)}")
    if len(w13_shape) != 3 or w13_shape[1] % 2 or w13_shape[2] != x.shape[1]:
        raise ValueError(f"w13 must be [E, 2 I, H] with H = {x.shape[1]}, got {list(w13_shape)}")
    count, inner, hidden = w13_shape[0], w13_shape[1] // 2, w13_shape[2]
    if w2_shape != (count, hidden, inner):
        raise ValueError(f"w2 must be [E, H, I] = {[count, hidden, inner]}, got {list(w2_shape)}")
    up, up_extra, up_kind, up_span = _parts("w13", w13, x)
    down, down_extra, down_kind, down_span = _parts("w2", w2, x)
    if w13.dtype != w2.dtype and (up_extra is not None and down_extra is not None):
        raise ValueError(f"w2 must be packed for {w13.dtype} as w13 is, got {w2.dtype}")
    fp16 = (w2 if up_extra is None else w13).dtype == torch.float16
    stacks = up, up_extra, w13_scale, w13_bias, down, down_extra, w2_scale, w2_bias
    options = expert_map, ACTIVATIONS.index(activation), weight_input, constant_weight
    return x, *stacks, weights, ids, *options, [up_kind, up_span, down_kind, down_span, count, inner, int(fp16)]


def experts(
    x: Tensor,
    w13: Tensor | PackedWeight,
    w2: Tensor | PackedWeight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str = "silu",
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    weight_input: bool = False,
    constant_weight: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """For each token of `x` [tokens, H], the sum of its experts' outputs times `weights`, in the order of `ids`.

    `w13` [E, 2I, H] holds each expert's rows of gate and then those of up, and `w2` is [E, H, I]. `expert_map` turns an
    id into an index of these, and an id or index that is out of range, such as -1, is skipped. With `weight_input` the
    weights multiply the experts' inputs instead. `out` may be `x`.
    """
    parts = w13_scale, w2_scale, w13_bias, w2_bias, expert_map
    arguments = op_arguments(x, w13, w2, weights, ids, activation, *parts, bool(weight_input), bool(constant_weight))
    if out is None:
        return _experts_op(*arguments)
    _experts_into_op(*arguments, out)
    return out
