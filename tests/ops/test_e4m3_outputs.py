"""Kernels that quantize what they produce, given `out_scale`."""

from functools import partial

import pytest
import torch

import fastbackend
from fastbackend.ops.gemm_config import NOTHING, holds_output_blocks
from fastbackend.ops.scaled_linear import run_gemm_to_blocks, run_scaled_gemm

from .batches import Batch, hints
from .compare import DTYPES, Expected, Failures, assert_same_bits, name_of
from .memory import E4M3, assert_padding_untouched, padded
from .products import ScaledProduct
from .test_attention import where  # noqa: F401
from .test_gemm_variants import legal_configs

pytestmark = [pytest.mark.usefixtures("poisoned_outputs"), pytest.mark.hopper]

SCALE = 0.003  # small enough for some results to saturate


def check_quantized(got, wide):
    """Allows the error of the 16-bit result `wide`, and half a step of e4m3."""
    __tracebackhide__ = True
    assert got.dtype == E4M3
    exact = (wide.exact / SCALE).clamp(-448, 448)
    expected = Expected(exact, exact.float())
    expected.bound = wide.bound / SCALE + exact.abs() / 16 + 2**-10
    expected.check(got.float())
    assert exact.abs().max() == 448


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_gated_product(device, scaling):
    product = ScaledProduct(device, (37, 336, 400), (scaling, scaling), "gated")
    check_quantized(fastbackend.scaled_gated_linear(*product.operands, out_scale=SCALE), product.expected)


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("shape", [(5, 224, 272), (1100, 3488, 400)], ids=name_of)
def test_every_gemm_kernel(shape, scaling):
    product, failures = ScaledProduct("cuda", shape, (scaling, scaling), "gated"), Failures()
    run = partial(run_scaled_gemm, *product.operands, None, 1, True, True, E4M3, out_scale=torch.tensor(SCALE).cuda())

    def check(config):
        out = run(out=padded(shape[:2], E4M3, "cuda", gap=16), config=config)
        check_quantized(out, product.expected)
        assert_padding_untouched(out)

    for config in legal_configs(False, product.described):
        if config.splits < 3 and config.multicast == NOTHING:
            failures.run(str(config), check, config)
    failures.assert_none()


def check_blocks(got, wide):
    __tracebackhide__ = True
    for part, expected in zip(got, fastbackend.quantize(wide, block=True), strict=True):
        assert_same_bits(part, expected)
        assert part.stride() == expected.stride()


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("shape", [(0, 128, 256), (37, 336, 400), (2051, 2048, 256)], ids=name_of)
def test_output_in_blocks_is_what_quantize_makes(device, shape, scaling):
    product = ScaledProduct(device, (max(shape[0], 2), *shape[1:]), (scaling, scaling), "gelu")
    x, weight, x_scale, weight_scale = product.operands
    run = partial(
        fastbackend.scaled_gated_linear,
        x[: shape[0]],
        weight,
        x_scale[: shape[0]],
        weight_scale,
        activation="gelu_tanh",
    )
    check_blocks(run(out_block=True), run())


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(5, 128, 272), (1100, 3456, 400)], ids=name_of)
def test_every_kernel_that_holds_blocks(shape):
    product, failures = ScaledProduct("cuda", shape, ("block", "block"), "gated"), Failures()
    arguments = *product.operands, None, 1, True, True, torch.bfloat16
    for config in *legal_configs(False, product.described), *legal_configs(True, product.described):
        if holds_output_blocks(config, product.described):
            got = run_gemm_to_blocks(*product.operands, 1, True, True, config)
            failures.run(str(config), check_blocks, got, run_scaled_gemm(*arguments, config=config))
    failures.assert_none()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(
    ("size", "cache"), [(64, None), (80, E4M3), (128, None), (128, E4M3), (256, None)], ids=name_of
)
def test_attention(where, size, cache, dtype):  # noqa: F811
    batch = Batch(*where, heads=(6, 2), size=size, dtype=dtype, cache_dtype=cache, padding=2)
    expected, _ = batch.expected()
    check_quantized(batch.run(out_scale=SCALE)[0], expected)
    for hint in hints(batch.device):
        out = padded((len(batch.q), 6 * size), E4M3, batch.device, gap=16).unflatten(1, (6, size))
        batch.run(out=out, out_scale=SCALE, max_query_len=hint)
        check_quantized(out, expected)
        assert_padding_untouched(out)


def test_outputs_that_cannot_be_quantized_are_refused(device):
    product = ScaledProduct(device, (2, 24, 64), ("row", "row"), "gated")
    with pytest.raises(ValueError, match=r"out_scale needs .* a multiple of 16 columns, got 24"):
        fastbackend.scaled_gated_linear(*product.operands, out_scale=1.0)
    with pytest.raises(ValueError, match=r"out_block needs .* a multiple of 16, got \[2, 64\] and \[48, 64\]"):
        fastbackend.scaled_gated_linear(*product.operands, out_block=True)
    with pytest.raises(ValueError, match="out_scale must be None if out_block"):
        fastbackend.scaled_gated_linear(*product.operands, out_scale=1.0, out_block=True)
    with pytest.raises(ValueError, match="multiple of 16 with out_scale, got 72"):
        Batch(device, [(1, 5)], size=72).run(out_scale=1.0)
    batch = Batch(device, [(1, 5)])
    with pytest.raises(ValueError, match=r"out must .*e4m3"):
        batch.run(out=torch.empty_like(batch.q), out_scale=1.0)
    with pytest.raises(ValueError, match="out_scale must have one element, got 2"):
        batch.run(out_scale=torch.ones(2, device=device))


@pytest.mark.parametrize(("size", "cache"), [(128, None), (128, E4M3), (256, None)], ids=name_of)
def test_attention_in_blocks(where, size, cache):  # noqa: F811
    batch = Batch(*where, heads=(6, 2), size=size, cache_dtype=cache, padding=2)
    batch.store(
        v=torch.randn(len(batch.position), 2, size, device=batch.device)
        * (1 + torch.arange(size, device=batch.device) // 128 * 9)
    )
    wide, _ = batch.expected()
    largest = wide.exact.flatten(1).unflatten(1, (-1, 128)).abs().amax(-1).clamp(min=2**-9)
    for hint in hints(batch.device):
        given = torch.empty(6 * size // 128, len(batch.q) + 3, device=batch.device)[:, 3:].T
        for out_block in True, given:
            (values, scales), _ = batch.run(out_block=out_block, max_query_len=hint)
            torch.testing.assert_close(scales.double(), largest / 448, rtol=0.03, atol=0)
            each = scales.repeat_interleave(128, 1).view(values.shape)
            assert ((values.float() * each - wide.exact).abs() <= wide.bound + wide.exact.abs() / 15 + each / 512).all()
        assert scales.data_ptr() == given.data_ptr()
    with pytest.raises(ValueError, match="multiple of 128 with out_block, got 64"):
        Batch(batch.device, [(1, 5)], size=64).run(out_block=True)
