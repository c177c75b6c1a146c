"""`quantize` and `quantized_rms_norm`."""

import pytest
import torch
import torch.nn.functional as F

import fastbackend

from .compare import DTYPES, Expected, name_of
from .memory import E4M3, padded_copy, poison

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

SCALINGS = {"row": {}, "block": {"block": True}, "given": {"scale": 0.01}}


def activations(device, shape, dtype):
    """Rows and blocks of very different sizes."""
    sizes = 4.0 ** torch.randint(-3, 3, (shape[0], -(-shape[1] // 128)), device=device)
    return padded_copy((torch.randn(shape, device=device) * sizes.repeat_interleave(128, 1)[:, : shape[1]]).to(dtype))


def assert_stands_for(quantized, exact, scale=None, block=False):
    __tracebackhide__ = True
    assert (quantized.values.dtype, quantized.values.shape) == (E4M3, exact.shape)
    if scale is None:
        width = 128 if block else exact.shape[1]
        wanted = torch.stack([part.abs().amax(1) for part in exact.split(width, 1)], 1).clamp(min=2**-9) / 448
        torch.testing.assert_close(quantized.scale, wanted.float(), rtol=1e-5, atol=0)
        scale = wanted.repeat_interleave(width, 1)[:, : exact.shape[1]]
    scaled = (exact / scale).clamp(-448, 448)
    half_a_step = 2.0 ** (scaled.abs().clamp(min=2**-6).log2().floor() - 4)
    assert ((quantized.values.double() - scaled).abs() <= 1.001 * half_a_step).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(
    "shape",
    [(0, 64), (1, 16), (7, 576), (3, 2064), (133, 14336), (2, 28672), (2203, 144), (1101, 2064), (601, 4112)],
    ids=name_of,
)
def test_quantize(device, shape, scaling, dtype):
    x = activations(device, shape, dtype)
    assert_stands_for(fastbackend.quantize(x, **SCALINGS[scaling]), x.double(), **SCALINGS[scaling])


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("shape", [(1, 16), (7, 576), (133, 4096), (3, 5120), (2, 16384)], ids=name_of)
def test_quantized_rms_norm(device, shape, scaling, adds, dtype):
    x, residual = activations(device, shape, dtype), activations(device, shape, dtype) if adds else None
    weight = torch.randn(shape[1], dtype=dtype, device=device)
    quantized, total = fastbackend.quantized_rms_norm(x, residual, weight, 1e-5, **SCALINGS[scaling])
    exact = x.double() + residual if adds else x.double()
    Expected(exact, exact.to(dtype)).check(total)
    assert_stands_for(quantized, F.rms_norm(exact, shape[1:], weight.double(), 1e-5), **SCALINGS[scaling])


@pytest.mark.parametrize("block", [False, True])
def test_rows_of_zeros_and_nan_spoil_nothing(device, block):
    x = activations(device, (4, 256), torch.bfloat16)
    x[1] = 0
    poison(x[3])
    values, scale = fastbackend.quantize(x, block=block)
    assert_stands_for(fastbackend.Quantized(values[:3], scale[:3]), x[:3].double(), block=block)
    assert values[3].float().isnan().all()
