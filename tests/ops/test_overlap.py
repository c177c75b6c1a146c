"""An output may lie in the buffer of an input, but may share no byte with it."""

import random

import pytest
import torch

import fastbackend

from .memory import E4M3


def test_exactly_the_views_that_share_an_element_are_refused():
    draw, weight = random.Random(0), torch.ones(4, 8)
    buffer, places = torch.zeros(512), torch.arange(512)
    refusals = 0
    for _ in range(300):
        rows = draw.randint(1, 5)
        x = (rows, 8), (4 * draw.randint(0, 12), 1), 4 * draw.randint(0, 20)
        out = (rows, 4), (draw.randint(4, 48), 1), draw.randint(0, 80)
        if torch.isin(places.as_strided(*x).flatten(), places.as_strided(*out).flatten()).any():
            refusals += 1
            with pytest.raises(ValueError, match="out must not share memory with x"):
                fastbackend.linear(buffer.as_strided(*x), weight, out=buffer.as_strided(*out))
        else:
            fastbackend.linear(buffer.as_strided(*x), weight, out=buffer.as_strided(*out))
    assert 50 < refusals < 250


def test_output_that_is_the_bias(device):
    x, weight, bias = (torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in ((1, 8), (8, 8), 8))
    with pytest.raises(ValueError, match="out must not share memory with bias"):
        fastbackend.linear(x, weight, bias, out=bias[None])


@pytest.mark.parametrize("name", ["x_scale", "weight_scale", "out_scale"])
def test_output_that_holds_a_scale(device, name):
    x, weight, out = (torch.ones(rows, 16, device=device).to(E4M3) for rows in (2, 32, 2))
    scales = {"x_scale": 1.0, "weight_scale": 1.0, "out_scale": 1.0, name: out.view(torch.float32)[1, 3]}
    with pytest.raises(ValueError, match=f"out must not share memory with {name}"):
        fastbackend.scaled_gated_linear(x, weight, **scales, out=out)
