"""`PackedWeight`, and the three functions that make one."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Size, Tensor

from fastbackend.ops.gemm_config import Kind
from fastbackend.ops.packed import fp4, int4, lossless
from fastbackend.ops.packed.layout import UNIT_ROWS, Layout, as_matrix, check_matrix


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A weight that `linear`, `gated_linear` or `experts` decodes as it multiplies. Its fields may change."""

    data: Tensor
    extra: Tensor  # bytes: the escapes that their headers have no room for, or a factor for each row
    layout: Layout
    experts: int | None = None  # whose matrices the layout holds as one, each below the one before

    @property
    def shape(self) -> Size:
        n, k = self.layout.n, self.layout.k
        return Size((n, k) if self.experts is None else (self.experts, n // self.experts, k))

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations that it multiplies."""
        return self.layout.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.extra.nbytes

    @property
    def is_plain(self) -> bool:
        """Whether `pack_weight` found that packing would not pay, and kept 16 bits."""
        return self.layout.kind == Kind.SIXTEEN_BITS

    @torch.no_grad()
    def unpack(self, dtype: torch.dtype | None = None, *, expert: int | None = None) -> Tensor:
        """The weight, or one expert's matrix, rounded to `dtype` or else to the weight's own."""
        layout, shape, first = self.layout, self.shape, 0
        if expert is not None:
            if not 0 <= expert < (self.experts or 0):
                raise ValueError(f"expert must be an index of the experts in shape {list(shape)}, got {expert}")
            layout, shape, first = layout._replace(n=shape[1]), shape[1:], expert * shape[1]
        matrix = self.data.new_empty(layout.n, layout.k, dtype=dtype or self.dtype)
        if self.is_plain:
            return matrix.copy_(self.data.flatten(0, -2)[first : first + layout.n]).view(shape)
        granules, headers = (part[first // UNIT_ROWS :][: layout.units] for part in self.layout.parts(self.data))
        for units, rows in layout.chunks():
            if layout.kind == Kind.LOSSLESS:
                values = lossless.decode(granules[units], headers[units], self.extra)
            else:
                decode = fp4.decode if layout.kind == Kind.FP4 else int4.decode
                factors = self.extra.view(torch.float32)[first:][: UNIT_ROWS * layout.units]
                values = decode(granules[units], headers[units], factors[rows], layout)
            matrix[rows] = values[: len(matrix[rows]), : layout.k]
        return matrix.view(shape)


def _repack(weight: Tensor, out: PackedWeight) -> None:
    if not isinstance(out, PackedWeight):
        raise ValueError(f"out must come from pack_weight, got a {type(out).__name__}")
    if out.layout.kind not in (Kind.SIXTEEN_BITS, Kind.LOSSLESS) or out.shape != weight.shape:
        raise ValueError(f"out must come from pack_weight and have shape {list(weight.shape)}, got {list(out.shape)}")
    if out.is_plain:
        out.data.copy_(weight)
        return
    tensors = lossless.encode(weight.flatten(0, -2).to(out.device), out.layout, most_escapes=weight.numel())
    if tensors is None:
        raise ValueError(
            f"weight does not fit in out: over about 1 in {lossless.WEIGHTS_PER_ESCAPE} of its values are zeros among "
            "others, or far from their neighbours in size"
        )
    out.data.copy_(tensors[0])
    out.extra.copy_(tensors[1])


@torch.no_grad()
def pack_weight(weight: Tensor, *, gated: bool = False, out: PackedWeight | None = None) -> PackedWeight:
    """A bf16 `weight` [N, K] or [E, N, K] in about 12.3 bits a value, with every bit kept, or plain if it packs badly.

    `gated` checks that it suits `gated_linear`. `out` is refilled in place, so that graphs which use it stay valid.
    """
    n, k, experts = check_matrix("weight", weight, torch.bfloat16, 8, gated)
    weight = weight.detach()
    if out is not None:
        _repack(weight, out)
        return out
    layout = Layout(int(Kind.LOSSLESS), n, k)
    if tensors := lossless.encode(
        weight.flatten(0, -2), layout, most_escapes=n * k // lossless.WEIGHTS_PER_ESCAPE + 16
    ):
        return PackedWeight(*tensors, layout, experts)
    plain = weight.clone(memory_format=torch.contiguous_format)
    return PackedWeight(
        plain, weight.new_empty(0, dtype=torch.uint8), layout._replace(kind=int(Kind.SIXTEEN_BITS)), experts
    )


def _joined(chunks: Iterable[tuple[Tensor, Tensor, Tensor]], layout: Layout, experts: int | None) -> PackedWeight:
    granules, headers, factors = zip(*chunks, strict=True)
    data = layout.new_data(headers[0].shape[2], headers[0].device)
    all_granules, all_headers = layout.parts(data)
    torch.cat(granules, out=all_granules)
    all_headers.copy_(torch.cat(headers))
    return PackedWeight(data, torch.cat(factors), layout, experts)


@torch.no_grad()
def pack_int4(codes: Tensor, scales: Tensor, zeros: Tensor | None = None, *, gated: bool = False) -> PackedWeight:
    """The weight `(codes - zeros) * scales`, for activations of the dtype of `scales`.

    `codes` is uint8 [N, K], from 0 to 15. `scales` and the uint8 `zeros` are [N, K / g]. Without `zeros`, they are 8.
    For `experts`, all three have a first dimension of E.
    """
    *_, experts = check_matrix("codes", codes, torch.uint8, 32, gated)
    scales, zeros = as_matrix("scales", scales, codes), None if zeros is None else as_matrix("zeros", zeros, codes)
    codes = codes.flatten(0, -2)
    layout = int4.layout_of(codes, scales, zeros)
    parts = (rows for _, rows in layout.chunks())
    return _joined(
        (int4.encode(codes[r], scales[r], None if zeros is None else zeros[r], layout) for r in parts), layout, experts
    )


@torch.no_grad()
def pack_fp4(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | float | None = None,
    *,
    gated: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> PackedWeight:
    """The weight `e2m1(codes) * scales * global_scale`, for activations of `dtype`.

    `codes` is uint8 [N, K], from 0 to 15. `scales` is MXFP4's uint8 exponents [N, K / 32], or NVFP4's e4m3 [N, K / 16].
    `global_scale` is one factor, or one for each row. For `experts`, the tensors have a first dimension of E, and
    `global_scale` may also be [E].
    """
    *_, experts = check_matrix("codes", codes, torch.uint8, 16, gated)
    scales, factors = as_matrix("scales", scales, codes), fp4.row_scales(global_scale, codes)
    codes = codes.flatten(0, -2)
    layout = fp4.layout_of(codes, scales, dtype)
    return _joined((fp4.encode(codes[r], scales[r], factors[r], layout) for _, r in layout.chunks()), layout, experts)
