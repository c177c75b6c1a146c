"""`scaled_linear` and `scaled_gated_linear`."""

from functools import partial
from itertools import product as combinations

import pytest
import torch

import fastbackend
from fastbackend.ops import gemm_config
from fastbackend.ops.gemm_config import NOTHING, GemmConfig, Operands
from fastbackend.ops.scaled_linear import operands_for, run_scaled_gemm

from .compare import DTYPES, Failures, assert_same_bits, assert_values, name_of
from .memory import E4M3, assert_padding_untouched, padded, padded_copy, poison
from .products import KINDS, SCALINGS, ScaledProduct
from .test_gemm_variants import legal_configs, tail_configs

pytestmark = [pytest.mark.usefixtures("poisoned_outputs"), pytest.mark.hopper]


def ones(device, *shape):
    return torch.ones(shape, device=device).to(E4M3)


def check(product):
    __tracebackhide__ = True
    op = partial(fastbackend.scaled_linear, bias=product.bias)
    if product.gated:
        op = partial(fastbackend.scaled_gated_linear, activation=product.activation)
    product.expected.check(op(*product.operands, out_dtype=product.expected.dtype))
    for aligned in True, False:
        product.check_into(lambda out: op(*product.operands, constant_weight=True, out=out), aligned)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scaling", list(combinations(SCALINGS, SCALINGS)), ids=name_of)
def test_every_pair_of_scalings(device, scaling, kind, dtype):
    check(ScaledProduct(device, (37, 331, 400), scaling, kind, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("m", [1, 16, 100, 512, 2051])
@pytest.mark.parametrize(("n", "k", "kind"), [(6144, 4096, "bias"), (4096, 14336, "plain"), (14336, 4096, "gated")])
def test_llama_layers(n, k, kind, m, scaling):
    check(ScaledProduct("cuda", (m, n, k), (scaling, scaling), kind))


@pytest.mark.gpu
@pytest.mark.parametrize(("scaling", "kind"), [("row", "bias"), ("row", "gated"), ("block", "gated")])
@pytest.mark.parametrize("shape", [(37, 203, 272), (300, 523, 4176), (1100, 6920, 400)], ids=name_of)
def test_every_kernel(shape, scaling, kind):
    product = ScaledProduct("cuda", shape, (scaling, scaling), kind)
    operands, failures = operands_for(*product.operands[2:]), Failures()
    for config in *legal_configs(shallow=False), *tail_configs():
        if config.splits in (1, 3) and gemm_config.suits(config, shape[2], operands):
            arguments = *product.operands, product.bias, product.gate, config.splits == 1, True, torch.bfloat16, None
            failures.run(str(config), product.check_into, partial(run_scaled_gemm, *arguments, config=config), True)
    failures.assert_none()


def test_leading_dimensions(device):
    product = ScaledProduct(device, (6, 40, 64), ("row", "row"))
    x, *others = product.operands
    assert_same_bits(
        fastbackend.scaled_linear(x.view(2, 3, 64), *others), fastbackend.scaled_linear(x, *others).view(2, 3, 40)
    )


@pytest.mark.parametrize(("m", "n", "k"), [(16, 128, 65536), (2048, 2048, 16384), (2048, 2048, 32768)])
@pytest.mark.gpu
def test_long_sums_do_not_stall(m, n, k):
    assert_values(fastbackend.scaled_linear(ones("cuda", m, k), ones("cuda", n, k), 1.0, 1.0), k)


@pytest.mark.parametrize(("m", "n"), list(combinations((1, 3, 4, 129), (16, 576, 2112))))
def test_padded_rows(device, m, n):
    x, weight = (padded_copy(ones(device, rows, 256), gap=128) for rows in (m, n))
    out = padded((m, n), torch.bfloat16, device, gap=128)
    assert_values(fastbackend.scaled_linear(x, weight, 1.0, 1.0, out=out), 256)
    assert_padding_untouched(out)


@pytest.mark.parametrize("k", [128, 256])
def test_block_scales_need_not_be_powers_of_two(device, k):
    x_scale, weight_scale = (
        torch.full((rows, k // 128), value, device=device) for rows, value in ((128, 0.75), (1, 1.5))
    )
    x = ones(device, 128, k)
    assert_values(fastbackend.scaled_linear(x, x, x_scale, weight_scale), 1.125 * k)


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_a_poisoned_row_leaves_the_others_alone(device, scaling):
    x, _, x_scale, _ = operands = ScaledProduct(device, (4, 256, 512), (scaling, scaling)).operands
    before = fastbackend.scaled_linear(*operands)
    poison(x[3]), poison(x_scale[3])
    assert_same_bits(fastbackend.scaled_linear(*operands)[:3], before[:3])


@pytest.mark.parametrize(("k", "operands"), [(4096, Operands.E4M3_BLOCKS), (16400, Operands.E4M3)])
def test_large_tiles_are_neither_chosen_nor_run_where_they_would_be_wrong(k, operands):
    assert max(config.tokens for config in gemm_config.candidates(4096, 4096, 4096, 132, Operands.E4M3)) == 256
    assert max(max(config[:2]) for config in gemm_config.candidates(4096, 4096, k, 132, operands)) == 128
    scaling = "block" if operands == Operands.E4M3_BLOCKS else "row"
    product = ScaledProduct("cpu", (2, 8, k), ("row", scaling))
    with pytest.raises(ValueError, match="at most 128 by 128"):
        run_scaled_gemm(
            *product.operands, None, 0, False, True, torch.bfloat16, config=GemmConfig(128, 256, 1, NOTHING, 4)
        )


def test_out_dtype_must_be_a_dtype(device):
    x, one = torch.zeros(16, 16, device=device).to(torch.float8_e4m3fn), torch.ones(1, device=device)
    with pytest.raises(TypeError, match=r"out_dtype must be a torch\.dtype, got 'bfloat16'"):
        run_scaled_gemm(x, x, one, one, None, 0, False, True, "bfloat16")
