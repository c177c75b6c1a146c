"""How a linear layer of either engine holds a `PackedWeight`."""

from typing import Any

from torch import Tensor, nn

from fastbackend import PackedWeight


def hold(layer: Any, weight: PackedWeight) -> None:
    """As parameters, which the engines put to sleep and copy a reload into. The caller drops what they replace."""
    layer.packed_data = nn.Parameter(weight.data, requires_grad=False)
    layer.packed_extra = nn.Parameter(weight.extra, requires_grad=False)
    layer.packed_layout = weight.layout


def hold_behind_weight(layer: Any, weight: PackedWeight) -> None:
    """As plain attributes, which the engines do not see. They reach the values through `layer.weight`."""
    layer.packed_data, layer.packed_extra, layer.packed_layout = weight.data, weight.extra, weight.layout


def is_packed(layer: Any) -> bool:
    return hasattr(layer, "packed_layout")


def packed_weight(layer: Any) -> PackedWeight:
    return PackedWeight(layer.packed_data, layer.packed_extra, layer.packed_layout)


def weight_of(layer: Any) -> Tensor | PackedWeight:
    """What `linear` multiplies by. Ask at each call, since reloading replaces a layer's tensors."""
    return packed_weight(layer) if is_packed(layer) else layer.weight
