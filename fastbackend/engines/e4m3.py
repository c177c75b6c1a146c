"""A linear layer with e4m3 weights, as both engines run it."""

from functools import partial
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
    after_gemm: bool = False  # as `scaled_linear` takes it

    def quantized(self, x: Tensor | Quantized) -> Quantized:
        if isinstance(x, Quantized):
            return x
        if x.dtype == torch.float8_e4m3fn and self.input_scale is not None:
            return Quantized(x, self.input_scale)
        values, scale = quantize(x.contiguous().view(-1, x.shape[-1]), self.input_scale, block=self.block)
        return Quantized(values.view(x.shape), scale)

    def norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        offset: float = 0.0,
        input_weight: Tensor | None = None,
    ) -> tuple[Quantized, Tensor]:
        scale, block = self.input_scale, self.block
        return quantized_rms_norm(
            x, residual, weight, eps, scale, block=block, weight_offset=offset, input_weight=input_weight
        )

    def linear(self, x: Tensor | Quantized, bias: Tensor | None = None) -> Tensor:
        operands = self._operands(x)
        return scaled_linear(*operands, bias, out_dtype=self.dtype, constant_weight=True, after_gemm=self.after_gemm)

    def gated_linear(
        self, x: Tensor | Quantized, reader: "E4m3Linear | None", activation: str = "silu"
    ) -> Tensor | Quantized:
        """A `reader` gets e4m3, unless its scales depend on a whole row."""
        values, *others = self._operands(x)
        gate = partial(scaled_gated_linear, activation=activation, constant_weight=True, after_gemm=False)
        if reader is None or not reader.block:
            out: Tensor = gate(values, *others, out_dtype=self.dtype, out_scale=reader.input_scale if reader else None)
            return out
        rows, scales = gate(values.view(-1, values.shape[-1]), *others, out_block=True)
        return Quantized(rows.view(*values.shape[:-1], -1), scales)

    def _operands(self, x: Tensor | Quantized) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        values, scale = self.quantized(x)
        return values, self.weight, scale, self.weight_scale
