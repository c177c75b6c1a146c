"""Random GEMM problems with their fp64 results."""

from functools import partial

import torch
import torch.nn.functional as F

from fastbackend.ops.gemm_config import Operands
from fastbackend.ops.scaled_linear import kind_of

from .compare import Expected
from .memory import E4M3, assert_padding_untouched, padded, padded_copy

KINDS = ["plain", "bias", "gated", "gelu"]
SCALINGS = ["tensor", "row", "block"]


def _product(x, weight, bias):
    return x @ weight.T if bias is None else x @ weight.T + bias


def _gated_product(activation, x, weight, bias):
    half = len(weight) // 2
    return activation(x @ weight[:half].T) * (x @ weight[half:].T)


FUNCTIONS = _product, partial(_gated_product, F.silu), partial(_gated_product, partial(F.gelu, approximate="tanh"))


class Product:
    """`shape` is (*batch, M, N, K). N counts the output's columns, and goes up to a multiple of 8 for a gated product.

    The inputs are surrounded by poison.
    """

    def __init__(self, device, shape, kind="plain", dtype=torch.bfloat16, gap=0):
        *rows, n, k = shape
        self._choose(kind)
        n += -n % 8 if self.gated else 0
        self.x = padded_copy(torch.randn(*rows, k, dtype=dtype, device=device), gap)
        self.weight = padded_copy(torch.randn(n * (1 + self.gated), k, dtype=dtype, device=device) * k**-0.5, gap)
        self.bias = padded_copy(torch.randn(n, dtype=dtype, device=device)) if kind == "bias" else None
        self.expected = Expected.of(FUNCTIONS[self.gate], self.x, self.weight, self.bias)

    def _choose(self, kind):
        self.gate = {"gated": 1, "gelu": 2}.get(kind, 0)
        self.gated, self.activation = self.gate > 0, "gelu_tanh" if kind == "gelu" else "silu"

    def check_into(self, run, aligned):
        """`run(out)` must fill an output whose rows are 16-byte aligned or not, and write nothing else."""
        __tracebackhide__ = True
        shape = self.expected.exact.shape
        gap = 8 + -shape[-1] % 8 + (0 if aligned else 3)
        out = padded(shape, self.expected.dtype, self.expected.exact.device, gap)
        run(out)
        self.expected.check(out)
        assert_padding_untouched(out)


def _scaled(device, rows, k, scaling, block_rows, size):
    """Random e4m3 values and scales, both surrounded by poison, and the fp64 matrix that they stand for."""
    values = padded_copy((8 * torch.randn(rows, k, device=device)).to(E4M3), gap=16)
    spans = {"tensor": (rows, k), "row": (1, k), "block": (block_rows, 128)}[scaling]
    scale = padded_copy((0.25 + torch.rand(-(-rows // spans[0]), -(-k // spans[1]), device=device)) * size / 8)
    spread = scale.double().repeat_interleave(spans[0], 0).repeat_interleave(spans[1], 1)
    return values, scale, values.double() * spread[:rows, :k]


class ScaledProduct(Product):
    """The same on e4m3 operands. `scaling` is one of SCALINGS for x, and one for the weight."""

    def __init__(self, device, shape, scaling, kind="plain", dtype=torch.bfloat16):
        m, n, k = shape
        self._choose(kind)
        n += -n % 8 if self.gated else 0
        x, x_scale, exact_x = _scaled(device, m, k, scaling[0], 1, 1)
        weight, weight_scale, exact_weight = _scaled(device, n * (1 + self.gated), k, scaling[1], 128, k**-0.5)
        self.operands = x, weight, x_scale, weight_scale
        self.described = Operands(kind_of(x_scale, weight_scale), *weight.shape)
        self.bias = padded_copy(torch.randn(n, dtype=dtype, device=device)) if kind == "bias" else None
        function = FUNCTIONS[self.gate]
        # Tensor cores sum e4m3 products with too few bits for fp16's standard, so bf16's is asked of both.
        plain = function(exact_x.bfloat16(), exact_weight.bfloat16(), self.bias).to(dtype)
        self.expected = Expected(function(exact_x, exact_weight, self.bias), plain)
