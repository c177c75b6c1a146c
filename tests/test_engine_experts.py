"""What both engines' experts share, on layers whose right outputs are known."""

import math

import pytest
import torch
from torch import nn

from fastbackend.engines.experts import Experts, Routing, formats

E4M3 = torch.float8_e4m3fn


def layer_of(**tensors):
    layer = nn.Module()
    for name, tensor in tensors.items():
        layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return layer


def first_channel(experts, layer):
    """For a one-hot token that expert 0 alone gets."""
    x, ids = torch.eye(1, experts.hidden, dtype=experts.dtype), torch.zeros(1, 1, dtype=torch.int64)
    return experts.run(layer, x, torch.ones(1, 1), ids)[0, 0].item()


def fp8_layer(hidden, inner, w13_scale, w2_scale):
    w13, w2 = torch.ones(1, 2 * inner, hidden), torch.eye(hidden, inner)[None]
    return layer_of(
        w13_weight=w13.to(E4M3), w2_weight=w2.to(E4M3), w13_weight_scale=w13_scale, w2_weight_scale=w2_scale
    )


@pytest.mark.parametrize("inner", [64, 128])
def test_gate_and_up_keep_their_own_scales(inner):
    experts = Experts(formats.FP8, 1, 256, inner, 1, torch.bfloat16)
    layer = fp8_layer(256, inner, torch.tensor([[2, 0.5]]), torch.ones(1))
    assert experts.objection(layer) is None
    experts.prepare(layer)
    assert first_channel(experts, layer) == pytest.approx(0.881, rel=0.01)


@pytest.mark.parametrize(("inner", "block"), [(192, 128), (192, 64), (128, 64)])
def test_scales_in_other_than_whole_blocks_are_refused(inner, block):
    across, along = math.ceil(inner / block), 256 // block
    layer = fp8_layer(256, inner, torch.ones(1, 2 * across, along), torch.ones(1, along, across))
    assert "not for whole blocks" in Experts(formats.FP8, 1, 256, inner, 1, torch.bfloat16).objection(layer)


@pytest.mark.parametrize(
    ("stored", "zero", "weight"), [(formats.GPTQ_V1, 7, 1), (formats.GPTQ_V2, 7, 2), (formats.AWQ, 0, 9)]
)
def test_zero_points_of_each_format(stored, zero, weight):
    def words(code, *shape):
        return torch.full((1, *shape[:-1], 4 * shape[-1]), 17 * code, dtype=torch.uint8).view(torch.int32)

    tensors = {}
    for name, n, k in ("w13", 64, 32), ("w2", 32, 32):
        tensors[f"{name}_qweight"] = words(9, k, n // 8) if stored is formats.AWQ else words(9, k // 8, n)
        tensors |= {f"{name}_scales": torch.ones(1, 1, n).half(), f"{name}_qzeros": words(zero, 1, n // 8)}
    experts, layer = Experts(stored, 1, 32, 32, 1, torch.float16, group_size=32), layer_of(**tensors)
    assert experts.objection(layer) is None
    experts.prepare(layer)
    assert first_channel(experts, layer) == pytest.approx(32 * weight**3 / (1 + math.exp(-weight)), rel=0.01)


@pytest.mark.parametrize("interleaved", [False, True])
def test_padding_is_never_read_and_a_reload_keeps_the_addresses(interleaved):
    """The engine has padded I from 32 to 64, and left NaN there."""
    gate_rows, up_rows = (slice(0, 64, 2), slice(1, 64, 2)) if interleaved else (slice(0, 32), slice(64, 96))
    layer = layer_of(
        **{
            f"{name}_weight": torch.empty(1, n, k // 2, dtype=torch.uint8)
            for name, n, k in [("w13", 128, 32), ("w2", 32, 64)]
        },
        w13_weight_scale=torch.empty(1, 128, 1, dtype=torch.uint8),
        w2_weight_scale=torch.empty(1, 32, 2, dtype=torch.uint8),
    )
    experts, seen = Experts(formats.MXFP4, 1, 32, 32, 1, torch.bfloat16, interleaved=interleaved), set()
    assert experts.objection(layer) is None
    # The codes 2, 4 and 5 stand for 1, 2 and 3.
    for gate, up, activation in (2, 4, 1.462), (5, 2, 2.858):
        for parameter in layer.w13_weight, layer.w13_weight_scale, layer.w2_weight_scale:
            parameter.fill_(255)
        for rows, code in (gate_rows, gate), (up_rows, up):
            layer.w13_weight[:, rows], layer.w13_weight_scale[:, rows] = 17 * code, 127
        layer.w2_weight[:], layer.w2_weight_scale[..., 0] = 17 * 2, 127
        experts.prepare(layer)
        assert first_channel(experts, layer) == pytest.approx(32 * activation, rel=0.01)
        seen.add((layer.ready_w13_data.data_ptr(), layer.ready_w2_data.data_ptr()))
    assert len(seen) == 1


def test_a_graphs_padding_chooses_no_expert():
    logits, padding = torch.randn(4, 16), torch.tensor([False, False, False, True])
    (_, ids), (_, unmasked) = (Routing(2).choose(logits, padding=mask) for mask in (padding, None))
    assert ids.tolist() == [*unmasked[:3].tolist(), [-1, -1]]


@pytest.mark.parametrize(
    ("routing", "experts"),
    [
        (Routing(2, "sqrtsoftplus"), 8),
        (Routing(2), 1025),
        (Routing(33), 64),
        (Routing(2, groups=3, top_groups=1), 8),
        (Routing(2, groups=64, top_groups=8), 128),
        (Routing(3, groups=4, top_groups=1), 8),
    ],
)
def test_routing_objects_to_what_the_op_would_refuse(routing, experts):
    assert routing.objection(experts)
    with pytest.raises(ValueError):
        routing.choose(torch.zeros(1, experts))
