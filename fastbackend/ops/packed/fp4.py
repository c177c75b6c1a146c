"""e2m1 values with block scales. csrc/gemm/formats/fp4.cuh says why the bits lie where they do."""

import math

import torch
from torch import Tensor

from fastbackend.ops.gemm_config import Kind
from fastbackend.ops.packed import nibbles
from fastbackend.ops.packed.layout import Layout

_PLACES: dict[torch.dtype, nibbles.Places] = {
    torch.bfloat16: ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (3, 4, 0, 1)),
    torch.float16: ((9, 10, 11, 15), (12, 13, 14, 0), (17, 18, 19, 23), (20, 21, 22, 8)),
}
_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6
_SPANS = {torch.uint8: 32, torch.float8_e4m3fn: 16}


def layout_of(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Layout:
    n, k = codes.shape
    if dtype not in _PLACES:
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float16, got {dtype}")
    nibbles.check_beside("scales", scales, codes, list(_SPANS))
    span = _SPANS[scales.dtype]
    if k % span or scales.shape != (n, k // span):
        raise ValueError(f"scales of {scales.dtype} must be [{n}, {k} / {span}], got {list(scales.shape)}")
    nibbles.check_at_most("codes", codes, 15)
    return Layout(int(Kind.FP4), n, k, span, dtype == torch.float16)


def row_scales(global_scale: Tensor | float | None, codes: Tensor) -> Tensor:
    """[rows in all, 1], in fp64."""
    if not isinstance(global_scale, Tensor):
        if global_scale is not None and not 0 < global_scale < math.inf:
            raise ValueError(f"global_scale must be positive and finite, got {global_scale}")
        global_scale = torch.tensor(global_scale or 1, dtype=torch.float64)
    rows = codes.shape[:-1]
    if global_scale.numel() != 1 and global_scale.shape not in (rows[:1], rows, (*rows, 1)):
        counts = len(codes) if codes.ndim == 2 else f"the shape [{len(codes)}] or {list(rows)}"
        raise ValueError(f"global_scale must have one element or {counts}, got shape {list(global_scale.shape)}")
    factors = global_scale.detach().to(codes.device, torch.float64).reshape(-1, 1)
    return factors.repeat_interleave(rows.numel() // len(factors), 0)


def _scale_byte(layout: Layout) -> tuple[int, int]:
    """Its bits of mantissa, and the exponent that a row's largest scale gets."""
    return (0, 253) if layout.span == 32 and not layout.fp16 else (3, 30)


def encode(codes: Tensor, scales: Tensor, global_scale: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Some units' granules and headers, and their rows' factors. A stored scale is positive and finite."""
    if scales.dtype == torch.uint8:
        values = nibbles.power_of_two(scales.int() - 127).masked_fill(scales == 255, math.nan)
    else:
        values = scales.double()
    mantissa_bits, top = _scale_byte(layout)
    blocks = codes.unflatten(1, (-1, layout.span))
    counts = ((blocks & 7).amax(2) > 0) & (values.abs() > 0)
    bits = values.abs().masked_fill(~counts, 2**-127).view(torch.int64) >> 52 - mantissa_bits
    largest = bits.amax(1, keepdim=True) >> mantissa_bits
    stored = bits - (largest - top << mantissa_bits)
    counts &= stored >> mantissa_bits > 0
    blocks = (blocks ^ 8 * (values < 0).byte()[..., None]) * counts[..., None]
    factors = global_scale * nibbles.power_of_two(largest - 1023 - int(layout.fp16))
    factors = factors.masked_fill(values.isnan().any(1, keepdim=True), math.nan)
    parts = nibbles.encode(blocks.flatten(1), (stored * counts).byte(), layout, _PLACES[layout.dtype])
    return *parts, nibbles.store_factors(factors)


def decode(granules: Tensor, headers: Tensor, factors: Tensor, layout: Layout) -> Tensor:
    """Of some units, in fp32."""
    codes, stored = nibbles.decode(granules, headers, layout, _PLACES[layout.dtype])
    mantissa_bits, top = _scale_byte(layout)
    bits = stored.long() + (1023 - top + int(layout.fp16) << mantissa_bits) << 52 - mantissa_bits
    scales = (bits.view(torch.float64) * factors.double()[:, None]).float()
    values = torch.tensor([*_MAGNITUDES, *(-float(value) for value in _MAGNITUDES)], device=codes.device)
    return (values[codes.int()].unflatten(1, (-1, layout.span)) * scales[..., None]).flatten(1)
