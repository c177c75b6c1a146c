"""What both engines' linear layers have in common."""

from torch import nn

from fastbackend.engines.support import linear_objection


def weight_objection(layer: nn.Module) -> str | None:
    weight = getattr(layer, "weight", None)
    if weight is None or weight.dim() != 2 or not weight.is_contiguous():
        return "the weight is not a dense matrix"
    return linear_objection(weight.shape[1], weight.dtype)
