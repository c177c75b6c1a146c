"""What the tensors of a 4-bit checkpoint mean, and which layers are taken. No engine is needed."""

from types import SimpleNamespace

import pytest
import torch
from four_bit_formats import words
from torch import nn

from fastbackend import gated_linear, linear
from fastbackend.engines.four_bit import formats
from fastbackend.engines.four_bit.layers import layer_objection

N, K = 16, 128


def layer_of(n=N, k=K, **tensors):
    layer = nn.Module()
    for name, tensor in tensors.items():
        layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    vars(layer).update(output_size=n, input_size=k, params_dtype=torch.bfloat16, logical_widths=[n // 2, n // 2])
    return layer


def nines(rows, columns):
    return words(torch.full((rows, columns), 9))


def gptq_layer(k=K, groups=1, stored_zero=7, **more):
    zeros = words(torch.full((groups, N), stored_zero))
    return layer_of(k=k, qweight=nines(N, k).T, scales=torch.ones(groups, N).bfloat16(), qzeros=zeros, **more)


@pytest.mark.parametrize(
    ("stored", "layer", "expected"),
    [
        (formats.GPTQ_V1, gptq_layer(), 128),
        (formats.GPTQ_V2, gptq_layer(), 256),
        (formats.GPTQ_V1, gptq_layer(stored_zero=15), -896),
        (formats.SYMMETRIC_GPTQ, gptq_layer(stored_zero=0), 128),
        (formats.AWQ, layer_of(qweight=nines(K, N), scales=torch.ones(1, N).bfloat16(), qzeros=0 * nines(1, N)), 1152),
    ],
    ids=["GPTQ v1", "GPTQ v2", "GPTQ v1 with a zero point of 16", "symmetric GPTQ", "AWQ with a zero point of 0"],
)
def test_zero_points(stored, layer, expected):
    assert linear(torch.ones(1, K).bfloat16(), stored.pack(layer)).tolist() == [[expected] * N]


@pytest.mark.parametrize(
    ("stored", "global_scales"),
    [
        (formats.MODELOPT_NVFP4, dict(weight_scale_2=[2, 0.5])),
        (formats.COMPRESSED_NVFP4, dict(weight_global_scale=[0.5, 2])),
    ],
    ids=["ModelOpt multiplies", "compressed-tensors divides"],
)
def test_gate_and_up_keep_their_own_global_scales(stored, global_scales):
    ones = {stored.codes: torch.full((N, K // 2), 0x22, dtype=torch.uint8)}
    ones[stored.scales] = torch.ones(N, K // 16).to(torch.float8_e4m3fn)
    layer = layer_of(**ones, **{name: torch.tensor(values) for name, values in global_scales.items()})
    out = gated_linear(torch.eye(K)[:1].bfloat16(), stored.pack(layer))
    assert out.flatten().tolist() == pytest.approx([0.881] * (N // 2), abs=0.004)


@pytest.mark.parametrize(
    ("layer", "settings", "objection"),
    [
        (gptq_layer(groups=2), dict(group_size=64), None),
        (gptq_layer(groups=2), dict(group_size=64, desc_act=True), "act-order"),
        (gptq_layer(), dict(group_size=-1, desc_act=True), None),  # One group has no order.
        (gptq_layer(groups=2, weight_g_idx=torch.arange(K) % 2), dict(group_size=64), "act-order"),
        # Half of 384 inputs. Its one row of scales must not pass for that of whole rows.
        (gptq_layer(k=192), dict(group_size=128), "not a multiple of the group size"),
        (gptq_layer(groups=4), dict(group_size=64), "laid out for another kernel"),
        (gptq_layer(k=192, groups=2), dict(group_size=96), "the group size is not"),
        (gptq_layer(k=48), dict(group_size=-1), "not a multiple of 32"),
        (gptq_layer(pre_quant_scale=torch.ones(K)), dict(group_size=128), "also has pre_quant_scale"),
    ],
)
def test_objections(layer, settings, objection):
    found = layer_objection(layer, formats.GPTQ_V1, SimpleNamespace(**settings))
    assert objection in found if objection else found is None
