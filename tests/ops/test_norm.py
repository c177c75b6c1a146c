"""`rms_norm` and `add_rms_norm`."""

import pytest
import torch

import fastbackend

from .compare import DTYPES, Expected, assert_same_bits, name_of
from .memory import padded_copy, poison

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

SHAPES = [
    (0, 64),
    (1, 8),
    (33, 128),
    (19, 264),
    (7, 576),
    (3, 1032),
    (5, 2048),
    (3, 2560),
    (4, 4096),
    (2, 5120),
    (2, 7168),
    (3, 8200),
    (2, 16384),
]


def normalize(x, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype) * weight


def inputs(device, shape, dtype, scale=1.0):
    """x, residual and weight, each with its own stride."""
    x, residual = torch.randn(2, *shape, dtype=dtype, device=device) * scale
    return padded_copy(x, 8), padded_copy(residual, 24), padded_copy(torch.randn(shape[1], dtype=dtype, device=device))


def check(x, residual, weight, eps=1e-5):
    before = torch.stack([x, residual])
    Expected.of(lambda x, w: normalize(x, w, eps), x, weight).check(fastbackend.rms_norm(x, weight, eps), "rms_norm")
    out, total = fastbackend.add_rms_norm(x, residual, weight, eps)
    Expected.of(lambda x, r, w: normalize(x + r, w, eps), x, residual, weight).check(out, "add_rms_norm")
    assert_same_bits(total, x + residual, "sum")
    assert_same_bits(torch.stack([x, residual]), before, "inputs")
    own = padded_copy(x, 8), padded_copy(residual, 24)
    returned = fastbackend.add_rms_norm(*own, weight, eps, in_place=True)
    assert returned[0] is own[0] and returned[1] is own[1]
    assert_same_bits(torch.stack(own), torch.stack([out, total]), "in place")


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_shapes(device, shape, dtype):
    check(*inputs(device, shape, dtype))


def test_in_place_refuses_arguments_that_share_memory(device):
    x, residual, weight = inputs(device, (4, 64), torch.bfloat16)
    before = torch.stack([x, residual])
    for arguments in (
        (x, x, weight),
        (x, residual, x[1]),
        (x, residual, residual[3]),
        (x, weight.expand(4, -1), x[0] + 1),
    ):
        with pytest.raises(ValueError, match=r"^(x|residual) must"):
            fastbackend.add_rms_norm(*arguments, 1e-5, in_place=True)
    assert_same_bits(torch.stack([x, residual]), before)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4099, 4096), (70001, 64), (300, 16384)], ids=name_of)
def test_many_tokens(shape):
    check(*inputs("cuda", shape, torch.bfloat16))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(("scale", "eps"), [(0.0, 1e-6), (1e-3, 1e-5), (1.0, 0.5), (3000.0, 1e-6)])
def test_magnitudes(device, scale, eps, dtype):
    """Small rows are ruled by `eps`, and the squares of large ones overflow fp16."""
    check(*inputs(device, (5, 576), dtype, scale), eps)


@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_weight_offset(device, shape):
    x, _, weight = inputs(device, shape, torch.bfloat16)
    out = fastbackend.rms_norm(x, weight, 1e-5, weight_offset=1.0)
    Expected.of(lambda x, w: normalize(x, w + 1, 1e-5), x, weight).check(out)


@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_input_weight_is_a_norm_before_the_add(device, shape):
    x, residual, weight = inputs(device, shape, torch.bfloat16)
    first, common = torch.randn_like(weight), dict(eps=1e-5, weight_offset=1.0)
    apart = fastbackend.add_rms_norm(fastbackend.rms_norm(x, first, **common), residual, weight, **common)
    together = fastbackend.add_rms_norm(x, residual, weight, input_weight=first, **common)
    assert_same_bits(torch.stack(together), torch.stack(apart))


def test_nan_row_stays_in_its_row(device):
    x, residual, weight = inputs(device, (4, 64), torch.bfloat16)
    clean, _ = fastbackend.add_rms_norm(x, residual, weight, 1e-5)
    poison(x[3])
    assert_same_bits(fastbackend.add_rms_norm(x, residual, weight, 1e-5)[0][:3], clean[:3])
