"""A linear layer with e4m3 weights, as both engines run it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastbackend import Quantized, quantize, quantized_rms_norm, scaled_gated_linear, scaled_linear


class E4m3Linear(NamedTuple):
    """Its input is 16-bit, what `norm` has quantized for it, or an e4m3 tensor in units of `input_scale`."""

    weight: Tensor  # [N, K]
    weight_scale: Tensor
    input_scale: Tensor | None  # None gives each token its own, or with `block` each 128 of its channels
    block: bool
    dtype: torch.dtype

    def norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Quantized, Tensor]:
        return quantized_rms_norm(x, residual, weight, eps, self.input_scale, block=self.block)

    def linear(self, x: Tensor | Quantized, bias: Tensor | None = None) -> Tensor:
        return scaled_linear(*self._operands(x), bias, out_dtype=self.dtype, constant_weight=True)

    def gated_linear(self, x: Tensor | Quantized, reader: "E4m3Linear | None") -> Tensor:
        """A `reader` with a fixed input scale gets e4m3."""
        out_scale = reader.input_scale if reader else None
        return scaled_gated_linear(*self._operands(x), out_dtype=self.dtype, constant_weight=True, out_scale=out_scale)

    def _operands(self, x: Tensor | Quantized) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if isinstance(x, Tensor) and x.dtype == torch.float8_e4m3fn and self.input_scale is not None:
            x = Quantized(x, self.input_scale)
        elif isinstance(x, Tensor):
            values, scale = quantize(x.contiguous().view(-1, x.shape[-1]), self.input_scale, block=self.block)
            x = Quantized(values.view(x.shape), scale)
        return x.values, self.weight, x.scale, self.weight_scale
