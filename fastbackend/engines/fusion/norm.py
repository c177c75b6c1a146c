"""RMSNorm with what comes before and after it: another norm, the residual add, and rounding to e4m3."""

from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fastbackend import Quantized, add_rms_norm, rms_norm
from fastbackend.engines.support import norm_objection

if TYPE_CHECKING:
    from fastbackend.engines.fusion.engine import Projection


class Pending(NamedTuple):
    """Stands for `rms_norm(x, weight) + residual`, which the norm that reads it will compute. Either may be None."""

    x: Tensor
    weight: Tensor | None
    residual: Tensor | None


@dataclass(frozen=True)
class Norm:
    """`module(x)` is an RMSNorm whose gain is its weight plus `offset`, and `module(x, residual)` adds first."""

    module: Any
    size: int
    eps: float
    offset: float = 0.0
    has_weight: bool = True
    overwrites: bool = False  # whether the engine's own module does so to `x` and `residual`, which are then free
    reader: "Projection | None" = None  # the FP8 layer that alone reads the output, for which it is quantized
    deferred: bool = False  # whether the norm that alone reads the output does this one's work too

    def objection(self, dtype: torch.dtype) -> str | None:
        if not self.has_weight or self.module.weight.dtype != dtype:
            return "not a plain RMSNorm"
        return norm_objection(self.size)

    def shares_launch_with(self, other: "Norm") -> bool:
        return (self.size, self.eps, self.offset) == (other.size, other.eps, other.offset)

    def run(
        self, x: Tensor, residual: Tensor | None = None, input_weight: Tensor | None = None, in_place: bool = False
    ) -> tuple[Tensor | Quantized, Tensor]:
        """The normalized sum and the sum, for `x` [tokens, size]. `input_weight` needs a residual."""
        weight, eps, offset = self.module.weight.data, self.eps, self.offset
        x, residual = x.contiguous(), None if residual is None else residual.contiguous()
        if self.reader is not None:
            return self.reader.operands().norm(x, residual, weight, eps, offset, input_weight)
        if residual is None:
            return rms_norm(x, weight, eps, weight_offset=offset), x
        return add_rms_norm(
            x, residual, weight, eps, weight_offset=offset, input_weight=input_weight, in_place=in_place
        )

    def install(self) -> None:
        self.module.fastbackend = self
        self.module.forward = MethodType(_forward, self.module)


def shaped(x: Any, *shape: int) -> Any:
    """A view of a tensor, or of the values of a `Quantized`, whose scales always have a row for each token."""
    return Quantized(x.values.view(shape), x.scale) if isinstance(x, Quantized) else x.view(shape)


def _forward(module: Any, x: Any, residual: Tensor | None = None, *others: Any, **options: Any) -> Any:
    norm, input_weight = module.fastbackend, None
    if isinstance(x, Pending):
        if x.residual is not None:  # from the last of Transformers' layers, which have a batch of one
            return norm.run(x.x, x.residual, x.weight)[0].unsqueeze(0)
        x, input_weight = x.x, x.weight
    # Some models keep their residual stream in fp32.
    mixed = x.dtype != module.weight.dtype or (residual is not None and residual.dtype != x.dtype)
    if mixed or ((others or options) and any(other is not None for other in (*others, *options.values()))):
        if input_weight is not None:
            x = rms_norm(x.contiguous(), input_weight, norm.eps, weight_offset=norm.offset)
        return type(module).forward(module, x, residual, *others, **options)
    if norm.deferred:
        return Pending(x, module.weight.data, None)
    if x.dim() == 2:
        # That halves what passes through L2. A compiler would add copies to keep its graph free of such writes.
        in_place = norm.overwrites and input_weight is None and not torch.compiler.is_compiling()
        normed, total = norm.run(x, residual, input_weight, in_place)
        return normed if residual is None else (normed, total)
    rows = None if residual is None else residual.reshape(-1, norm.size)
    normed, total = norm.run(x.reshape(-1, norm.size), rows, input_weight)
    return shaped(normed, *x.shape) if residual is None else (shaped(normed, *x.shape), total.view(x.shape))
