"""How a linear layer of either engine holds a `PackedWeight`."""

from collections.abc import Iterable
from typing import Any

import torch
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


def move_into(packed: Tensor, parameters: Iterable[Tensor]) -> None:
    """Moves a checkpoint's parameters into the memory of the weight that was packed from them, where they fit.

    They then cost no memory and hold nonsense. An engine can still write a reload into them, and have it packed again.
    """
    free = packed.data.view(-1).view(torch.uint8)
    for parameter in parameters:
        if (size := parameter.nbytes) <= len(free):
            parameter.data = free[:size].view(parameter.dtype).view(parameter.shape)
            free = free[size:]


def is_packed(layer: Any) -> bool:
    return hasattr(layer, "packed_layout")


def packed_weight(layer: Any) -> PackedWeight:
    return PackedWeight(layer.packed_data, layer.packed_extra, layer.packed_layout)


def weight_of(layer: Any) -> Tensor | PackedWeight:
    """What `linear` multiplies by. Ask at each call, since reloading replaces a layer's tensors."""
    return packed_weight(layer) if is_packed(layer) else layer.weight
