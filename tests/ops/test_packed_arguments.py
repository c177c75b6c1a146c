"""Bad arguments to the packers, and to the GEMM on what they return, raise a ValueError that names them."""

import math
from dataclasses import replace

import pytest
import torch

import fastbackend

from .memory import E4M3
from .narrow import ONE_OF_EACH, NarrowProduct, random_weight
from .test_arguments import cut, extra_dimension, misaligned_rows, misaligned_start, naming, strided_elements

CODES = torch.ones(24, 768, dtype=torch.uint8)
VALID = {
    "pack_weight": {"weight": CODES.bfloat16()},
    "pack_int4": {"codes": CODES, "scales": CODES[:, :6].half(), "zeros": CODES[:, :6]},
    "pack_fp4": {"codes": CODES, "scales": CODES[:, :24]},
}
BAD_MATRICES = [
    lambda matrix: matrix[None, None],
    cut(0, 0),
    cut(1, 0),
    cut(1, 764),
    torch.Tensor.half,
    torch.Tensor.tolist,
]
BAD = [
    ("pack_weight", "weight", BAD_MATRICES),
    ("pack_int4", "codes", [*BAD_MATRICES, torch.Tensor.char, 16 * CODES]),
    ("pack_int4", "scales", [extra_dimension, cut(0, 8), cut(1, 0), cut(1, 5), torch.Tensor.float, 1.0]),
    ("pack_int4", "scales", [CODES[:, :8].half(), CODES[:, :48].half(), CODES[:, :6].half().to("meta")]),
    ("pack_int4", "zeros", [cut(0, 8), cut(1, 3), torch.Tensor.int, 17 * CODES[:, :6], 8]),
    ("pack_fp4", "codes", [*BAD_MATRICES, 16 * CODES]),
    ("pack_fp4", "scales", [extra_dimension, cut(0, 8), CODES[:, :48], CODES[:, :24].view(E4M3), torch.Tensor.half]),
    ("pack_fp4", "global_scale", [0.0, -1, math.nan, math.inf, torch.ones(2), torch.ones(24, 2)]),
    ("pack_fp4", "dtype", [torch.float32]),
]


@pytest.mark.parametrize(("packer", "name", "changes"), BAD, ids=lambda value: value if type(value) is str else "")
def test_bad_packer_argument(packer, name, changes):
    pack, valid = getattr(fastbackend, packer), VALID[packer]
    assert pack(**valid).shape == CODES.shape
    for change in changes:
        with naming(name):
            pack(**valid | {name: change(valid[name]) if callable(change) else change})


@pytest.mark.parametrize("packer", VALID)
def test_gated_needs_two_halves_of_whole_units(packer):
    with pytest.raises(ValueError, match="a multiple of 8 each, got 24"):
        getattr(fastbackend, packer)(**VALID[packer], gated=True)
    weight = getattr(fastbackend, packer)(**VALID[packer])
    with naming("weight"):
        fastbackend.gated_linear(CODES.to(weight.dtype), weight)


def test_out_of_another_shape_or_format():
    weight = CODES.bfloat16()
    for out in fastbackend.pack_weight(weight[:16]), fastbackend.pack_int4(**VALID["pack_int4"]), weight.clone():
        with naming("out"):
            fastbackend.pack_weight(weight, out=out)


@pytest.mark.hopper
@pytest.mark.parametrize("form", ONE_OF_EACH, ids=str)
def test_bad_gemm_argument(device, form):
    product = NarrowProduct(device, (16, 64, 256), form, "bias")
    valid = {"x": product.x, "weight": product.weight, "bias": product.bias, "out": product.x.new_empty(16, 64)}
    bad = {
        "x": [cut(1, 128), torch.Tensor.half, strided_elements, misaligned_start, misaligned_rows],
        "bias": [cut(0, 63), torch.Tensor.half],
        "out": [cut(0, 15), cut(1, 56), torch.Tensor.half],
    }
    for name, changes in bad.items():
        for change in changes:
            with naming(name):
                fastbackend.linear(**valid | {name: change(valid[name])})
    with naming("x"):
        fastbackend.linear(product.x.half(), product.weight)


@pytest.mark.parametrize("form", ONE_OF_EACH, ids=str)
def test_tensors_that_are_not_the_layouts_are_never_read(form):
    weight, _ = random_weight("cpu", 64, 256, form)
    spoilt = [replace(weight, layout=weight.layout._replace(**change)) for change in ({"n": 72}, {"kind": 1})]
    spoilt += [replace(weight, data=change(weight.data)) for change in (cut(0, 7), cut(1, 16), misaligned_start)]
    # A list of escapes may have any length, since the kernel stops at its end.
    changes = [misaligned_start, torch.Tensor.char, *[cut(0, 16)] * (form.weights != "packed")]
    spoilt += [replace(weight, extra=change(weight.extra)) for change in changes]
    for other in spoilt:
        with naming("weight"):
            fastbackend.linear(torch.ones(1, 256).bfloat16(), other)


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_weight_on_another_device():
    with naming("weight"):
        fastbackend.linear(CODES.bfloat16().cuda(), fastbackend.pack_weight(CODES.bfloat16()))


@pytest.mark.parametrize("form", ONE_OF_EACH, ids=str)
@pytest.mark.parametrize("part", ["data", "extra"])
def test_out_inside_the_weight(form, part):
    weight, _ = random_weight("cpu", 64, 256, form)
    out = getattr(weight, part).view(-1)[-128:].view(torch.bfloat16)[None]
    with pytest.raises(ValueError, match="out must not share memory with weight"):
        fastbackend.linear(torch.ones(1, 256).bfloat16(), weight, out=out)
