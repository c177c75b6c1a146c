"""Random packed and 4-bit weights, with the matrices that they stand for worked out apart from the packers."""

from dataclasses import replace
from typing import NamedTuple

import torch

import fastbackend

from .compare import Expected
from .memory import E4M3, padded_copy
from .products import FUNCTIONS, Product

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


class Format(NamedTuple):
    weights: str  # one of gemm_config.FORMATS
    detail: int | str  # a group's size or "row"; for packed weights, where the escapes are
    dtype: torch.dtype = torch.bfloat16

    def __str__(self):
        return f"{self.weights}-{self.detail}{'-fp16' * (self.dtype == torch.float16)}"

    @property
    def k_multiple(self):
        return 8 if self.weights == "packed" else 32 if self.detail == "row" else self.detail


def in_both_dtypes(names, details):
    return [Format(n, d, dtype) for n in names for d in details for dtype in (torch.bfloat16, torch.float16)]


LOSSLESS = [Format("packed", escapes) for escapes in ("none", "spread", "clustered")]
INT4 = in_both_dtypes(["int4", "int4-zeros"], [32, 64, 128, 256, "row"])
FP4 = in_both_dtypes(["fp4"], [16, 32])
FORMATS = LOSSLESS + INT4 + FP4
ONE_OF_EACH = [LOSSLESS[1], Format("int4", 128), Format("int4-zeros", 32), Format("fp4", 16)]


def lossless_matrix(device, n, k, escapes):
    """With no escapes, one in 1000, or many in one place. Some are far larger than the rest, and some far smaller."""
    weight = torch.randn(n, k, device=device)
    weight += weight.sign() / 16 + (weight == 0)
    larger = 2.0**17 if k >= 256 else 2.0**-20  # in a short row, the packer takes a large value for the norm
    if escapes == "spread":
        rare = torch.randint(n * k, (1 + n * k // 1000,), device=device)
        # A large one hides the rest of its row in a sum, so most rows get none.
        large = min(len(rare) // 2, n // 4)
        weight.view(-1)[rare[:large]] *= larger
        weight.view(-1)[rare[large:]] *= 2.0**-30
    elif escapes == "clustered":
        # In the last rows and columns, where a tile is ragged: as many as a packed weight is sure to have room for.
        corner = weight[-8:, -min(60, 1 + n * k // 8192) :]
        corner[:, 0::2], corner[:, 1::2] = corner[:, 0::2] * 2.0**-40, corner[:, 1::2] * larger
    return (weight * k**-0.5).bfloat16()


def random_codes(device, *shape, most=15):
    return torch.randint(most + 1, shape, dtype=torch.uint8, device=device)


def _spread(values, codes):
    return values.double().repeat_interleave(codes.shape[1] // values.shape[1], 1)


def int4_matrix(codes, scales, zeros=None):
    return (codes.double() - (8 if zeros is None else _spread(zeros, codes))) * _spread(scales, codes)


def fp4_matrix(codes, scales, global_scale=1.0):
    factors = 2 ** (scales.double() - 127) if scales.dtype == torch.uint8 else scales.double()
    rows = torch.as_tensor(global_scale, dtype=torch.float64, device=codes.device).reshape(-1, 1)
    return rows.new_tensor(E2M1)[codes.long()] * _spread(factors, codes) * rows


def random_weight(device, n, k, form):
    """A `PackedWeight` surrounded by poison, and its fp64 matrix."""
    if form.weights == "packed":
        exact = lossless_matrix(device, n, k, form.detail)
        weight = fastbackend.pack_weight(exact)
        assert not weight.is_plain
    else:
        codes = random_codes(device, n, k)
        sizes = 0.25 + torch.rand(n, 1 if form.detail == "row" else k // form.detail, device=device)
        if form.weights != "fp4":
            zeros = random_codes(device, *sizes.shape, most=16) if form.weights == "int4-zeros" else None
            parts = codes, (sizes * k**-0.5 / 4).to(form.dtype), zeros
            weight, exact = fastbackend.pack_int4(*parts), int4_matrix(*parts)
        else:
            parts = codes, (200 * sizes).to(E4M3), (1 + torch.rand(n, device=device)) * k**-0.5 / 600
            if form.detail == 32:
                parts = codes, (sizes * k**-0.5 / 2).log2().add(127).byte()
            weight, exact = fastbackend.pack_fp4(*parts, dtype=form.dtype), fp4_matrix(*parts)
    return replace(weight, data=padded_copy(weight.data, 0), extra=padded_copy(weight.extra, 0)), exact.double()


class NarrowProduct(Product):
    """A `Product` whose weight is in one of FORMATS. K goes up to the next that the format takes."""

    def __init__(self, device, shape, form, kind="plain", gap=0):
        *rows, n, k = shape
        self._choose(kind)
        n, k = n + (-n % 8 if self.gated else 0), k + -k % form.k_multiple
        self.x = padded_copy(torch.randn(*rows, k, dtype=form.dtype, device=device), gap)
        self.weight, self.matrix = random_weight(device, n * (1 + self.gated), k, form)
        self.bias = padded_copy(torch.randn(n, dtype=form.dtype, device=device)) if kind == "bias" else None
        function = FUNCTIONS[self.gate]
        exact = function(self.x.double(), self.matrix, self.bias)
        self.expected = Expected(exact, function(self.x, self.matrix.to(form.dtype), self.bias))
        if form.weights == "packed":
            # An output that a large escape dominates must not excuse errors in its neighbours. The weight is exact, so
            # each may be off by its rounding, and by what fp32 loses of its own terms.
            sizes = self.x.double().abs() @ self.matrix.abs().T
            if self.gated:
                gate, up = (self.x.double() @ self.matrix.T).abs().tensor_split(2, -1)
                sizes = 2 * (sizes[..., :n] * up + sizes[..., n:] * gate) + 256 * gate * up
            self.expected.bound = exact.abs() * torch.finfo(form.dtype).eps + sizes * (k / 16 + 32) * 2**-22
