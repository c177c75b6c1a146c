"""`scaled_linear` and `scaled_gated_linear`."""

from functools import partial
from itertools import product as combinations

import pytest
import torch

import fastbackend
from fastbackend.ops import gemm_config
from fastbackend.ops.gemm_config import NOTHING, GemmConfig, Kind, Operands
from fastbackend.ops.scaled_linear import run_scaled_gemm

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
@pytest.mark.parametrize("kind", ["bias", "gated"])
@pytest.mark.parametrize(
    ("shape", "scaling"),
    [
        *combinations([(37, 203, 272), (300, 523, 4176), (1100, 6920, 400)], ["row", "block"]),
        # Multiples of 64 rows reach the kernels with tokens on the 64-row side, and a long K those that park sums.
        *combinations([(37, 64, 272), (300, 576, 4176), (1100, 6976, 400)], ["block"]),
        ((700, 6928, 16528), "row"),
    ],
    ids=name_of,
)
def test_every_kernel(shape, scaling, kind):
    product, failures = ScaledProduct("cuda", shape, (scaling, scaling), kind), Failures()
    for config in *legal_configs(False, product.described), *tail_configs(product.described):
        if config.splits in (1, 3, 16) and (shape[2] < 16384 or config.tokens > 128):
            arguments = *product.operands, product.bias, product.gate, config.splits == 1, True, torch.bfloat16, None
            failures.run(str(config), product.check_into, partial(run_scaled_gemm, *arguments, config=config), True)
    failures.assert_none()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bias", "gelu"])
def test_every_block_kernel_gives_the_same_bits(kind):
    """In fp16, with the shallowest ring, and with output of either alignment."""
    product, failures = ScaledProduct("cuda", (300, 576, 1040), ("block", "block"), kind, torch.float16), Failures()
    run = partial(run_scaled_gemm, *product.operands, product.bias, product.gate, True, True, torch.float16, None)
    first = run(config=GemmConfig(64, 8, 1, NOTHING, 4))
    for config in legal_configs(True, product.described._replace(invariant=True)):
        failures.run(str(config), assert_same_bits, run(config=config), first)
        failures.run(str(config), product.check_into, partial(run, config=config), False)
    failures.assert_none()


def test_leading_dimensions(device):
    product = ScaledProduct(device, (6, 40, 64), ("row", "row"))
    x, *others = product.operands
    assert_same_bits(
        fastbackend.scaled_linear(x.view(2, 3, 64), *others), fastbackend.scaled_linear(x, *others).view(2, 3, 40)
    )


@pytest.mark.parametrize(
    ("m", "n", "k"), [(16, 128, 65536), (2048, 2048, 16384), (2048, 2048, 32768), (2048, 4096, 131072)]
)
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


@pytest.mark.gpu
def test_parked_sums_keep_tokens_apart():
    x, *_ = operands = ScaledProduct("cuda", (256, 128, 16528), ("row", "row")).operands
    config = GemmConfig(128, 256, 1, NOTHING, 4)
    run = partial(run_scaled_gemm, *operands, None, 0, False, True, torch.float16, config=config)
    before = run()
    poison(x[1::2])
    assert_same_bits(run()[::2], before[::2])


@pytest.mark.parametrize(("k", "scaling"), [(4096, "block"), (16400, "row")])
def test_tiles_that_only_sum_in_tensor_cores_are_neither_chosen_nor_run_where_they_would_be_wrong(k, scaling):
    product = ScaledProduct("cpu", (2, 64, k), ("row", scaling))
    assert (192, 192) in gemm_config.tiles(Operands(Kind.E4M3, 64, 4096))
    assert (192, 192) not in gemm_config.tiles(product.described)
    with pytest.raises(ValueError, match="no kernel for these operands"):
        run_scaled_gemm(
            *product.operands, None, 0, False, True, torch.bfloat16, config=GemmConfig(192, 192, 1, NOTHING, 4)
        )


def test_sums_are_parked_only_where_overlapping_tiles_pair_the_same_rows():
    assert (128, 256) in gemm_config.tiles(Operands(Kind.E4M3, 6928, 32768))
    assert (128, 256) not in gemm_config.tiles(Operands(Kind.E4M3, 6920, 32768))


def test_out_dtype_must_be_a_dtype(device):
    x, one = torch.zeros(16, 16, device=device).to(torch.float8_e4m3fn), torch.ones(1, device=device)
    with pytest.raises(TypeError, match=r"out_dtype must be a torch\.dtype, got 'bfloat16'"):
        run_scaled_gemm(x, x, one, one, None, 0, False, True, "bfloat16")


@pytest.mark.parametrize("value", [0, -1.0, float("nan")])
@pytest.mark.parametrize("name", ["x_scale", "weight_scale", "out_scale"])
def test_a_number_that_is_no_scale_is_refused(name, value):
    scales = {"x_scale": 1.0, "weight_scale": 1.0, "out_scale": 1.0, name: value}
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        fastbackend.scaled_gated_linear(ones("cpu", 2, 16), ones("cpu", 32, 16), **scales)
