"""4-bit integers. csrc/gemm/formats/int4.cuh says why the scales and zero points are stored as they are."""

import torch
from torch import Tensor

from fastbackend.ops.gemm_config import Kind
from fastbackend.ops.packed import nibbles
from fastbackend.ops.packed.layout import Layout

_PLACES = (0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)


def layout_of(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Layout:
    n, k = codes.shape
    nibbles.check_beside("scales", scales, codes, [torch.bfloat16, torch.float16])
    groups = scales.shape[1] if scales.ndim == 2 and len(scales) == n else 0
    if not groups or k % groups or not (groups == 1 or k // groups in (32, 64) or k // groups % 128 == 0):
        raise ValueError(
            f"scales must be [{n}, {k} / g] for groups g of 32, 64, a multiple of 128 or {k}, got {list(scales.shape)}"
        )
    nibbles.check_at_most("codes", codes, 15)
    if zeros is not None:
        nibbles.check_beside("zeros", zeros, codes, [torch.uint8])
        if zeros.shape != scales.shape:
            raise ValueError(f"zeros must have the shape of scales, {list(scales.shape)}, got {list(zeros.shape)}")
        nibbles.check_at_most("zeros", zeros, 16)
    span = 32 if groups > 1 and k // groups < 128 else 128
    return Layout(int(Kind.INT4 if zeros is None else Kind.INT4_ZEROS), n, k, span, scales.dtype == torch.float16)


def _kernel_gain(layout: Layout) -> float:
    """What the kernel makes of a code that is 1 above its zero point, with a stored scale of 1."""
    return 1 if layout.fp16 else 2**-133 if layout.kind == Kind.INT4 else 2**-6


def encode(codes: Tensor, scales: Tensor, zeros: Tensor | None, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Some units' granules and headers, and their rows' factors."""
    factors = scales.new_ones(len(scales), 1, dtype=torch.float64)
    if not layout.fp16:
        largest = scales.float().nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
        factors = nibbles.power_of_two(((largest.view(torch.int32) >> 23) - 120).clamp(max=127))
    stored = [(scales.double() / (factors * _kernel_gain(layout))).to(layout.dtype)]
    if zeros is not None:
        stored.append((-1024 - zeros.float() if layout.fp16 else zeros.float() / -64).to(layout.dtype))
    spans = torch.stack(stored, 2).repeat_interleave(-(-layout.k // layout.span) // scales.shape[1], 1)
    return *nibbles.encode(codes, spans.flatten(1).view(torch.uint8), layout, _PLACES), nibbles.store_factors(factors)


def decode(granules: Tensor, headers: Tensor, factors: Tensor, layout: Layout) -> Tensor:
    """Of some units, in fp32."""
    codes, scale_bytes = nibbles.decode(granules, headers, layout, _PLACES)
    codes = codes.unflatten(1, (-1, layout.span))
    stored = scale_bytes.view(layout.dtype).view(*codes.shape[:2], -1)
    scales = (stored[..., :1].double() * (factors.double()[:, None, None] * _kernel_gain(layout))).float()
    addends = stored[..., 1:].float()
    zeros = 8 if layout.kind == Kind.INT4 else -1024 - addends if layout.fp16 else -64 * addends
    return ((codes.float() - zeros) * scales).flatten(1)
