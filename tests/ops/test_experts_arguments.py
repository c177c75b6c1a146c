"""What `route` and `experts` refuse, and weights that are packed for experts."""

import pytest
import torch

import fastbackend

from .compare import assert_same_bits
from .memory import E4M3
from .narrow import random_codes


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": zeros(8)}, r"logits must be \[tokens, E\]"),
        ({"logits": ints(3, 8)}, "logits must be bfloat16 or float16 or float32"),
        ({"logits": zeros(3, 1025)}, "logits must be for 1 to 1024 experts"),
        ({"logits": zeros(8, 3).T}, "logits must be contiguous in its last"),
        ({"k": 0}, "k must be from 1 to 8"),
        ({"logits": zeros(3, 64), "k": 33}, "k must be from 1 to 32"),
        ({"k": 3, "groups": 4, "top_groups": 1}, "k must be from 1 to 2"),
        ({"scoring": "tanh"}, "scoring must be"),
        ({"bias": zeros(7)}, "bias must have shape"),
        ({"groups": 2}, "top_groups must be given"),
        ({"groups": 3, "top_groups": 1}, "groups must be from 1 to 32 and divide"),
        ({"groups": 0, "top_groups": 0}, "groups must be from 1"),
        ({"groups": 2, "top_groups": 3}, "top_groups must be from 1 to 2"),
    ],
)
def test_route_refuses(changes, message):
    with pytest.raises(ValueError, match=message):
        fastbackend.route(**{"logits": zeros(3, 8), "k": 2} | changes)


def layer():
    weights = {"w13": zeros(4, 64, 128), "w2": zeros(4, 128, 32)}
    return {"x": zeros(3, 128), **weights, "weights": torch.ones(3, 2), "ids": ints(3, 2)}


IN_E4M3 = {"w13": zeros(4, 64, 128, dtype=E4M3), "w2": zeros(4, 128, 32, dtype=E4M3), "w13_scale": torch.ones(4)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": zeros(1, 3, 128)}, r"x must be \[tokens, H\]"),
        ({"x": zeros(3, 132)[:, 4:]}, "x must be aligned"),
        ({"w13": zeros(64, 128)}, r"w13 must be \[E, 2 I, H\]"),
        ({"w13": zeros(4, 64, 128).half()}, "w13 must have the dtype of x"),
        ({"w13": zeros(4, 72, 128)[:, :64]}, "w13 must have evenly spaced rows"),
        ({"w2": zeros(4, 32, 128)}, r"w2 must be \[E, H, I\] = \[4, 128, 32\]"),
        ({"w13": zeros(4, 24, 128), "w2": zeros(4, 128, 12)}, "w2 must have an I that is a multiple of 8"),
        ({"w13": zeros(1025, 16, 128), "w2": zeros(1025, 128, 8)}, "w13 must hold 1 to 1024 experts"),
        ({"ids": ints(3, 2).long()}, "ids must be int32"),
        ({"ids": ints(2, 2)}, "ids must have shape"),
        ({"ids": ints(3, 4)[:, :2]}, "ids must be contiguous"),
        ({"ids": ints(3, 33)}, "ids must have 1 to 32"),
        ({"weights": zeros(3, 2)}, "weights must be float32"),
        ({"weights": torch.ones(3, 1)}, "weights must have shape"),
        ({"activation": "relu"}, "activation must be one of"),
        ({"w13_bias": zeros(4, 32)}, "w13_bias must have shape"),
        ({"w2_bias": torch.ones(4, 128)}, "w2_bias must have the dtype of x"),
        ({"expert_map": ints(8).long()}, "expert_map must be int32"),
        ({"out": zeros(3, 64)}, "out must have shape"),
        ({"w2_scale": torch.ones(4)}, "w2_scale must be given if, and only if"),
        (IN_E4M3, "w2_scale must be given if, and only if"),
        (IN_E4M3 | {"w2": zeros(4, 128, 32)}, "w2 must be float8_e4m3fn if"),
        (IN_E4M3 | {"w2_scale": torch.ones(4, 2)}, r"w2_scale must have one element, or the shape \[4\], \[4, 128\]"),
    ],
)
def test_experts_refuses(changes, message):
    with pytest.raises(ValueError, match=message):
        fastbackend.experts(**layer() | changes)


def test_out_inside_a_weight():
    arguments = layer()
    with pytest.raises(ValueError, match="out must not share memory with w13"):
        fastbackend.experts(**arguments, out=arguments["w13"][1, :3])


def test_a_weight_packed_for_another_dtype():
    w13 = fastbackend.pack_int4(random_codes("cpu", 4, 64, 128), torch.ones(4, 64, 1).half())
    with pytest.raises(ValueError, match=r"x must be torch\.float16, for which w13 was packed"):
        fastbackend.experts(**layer() | {"w13": w13})


def fp4_parts(*global_shape):
    return random_codes("cpu", 3, 16, 96), (1 + torch.rand(3, 16, 6)).to(E4M3), 1 + torch.rand(global_shape)


STACKS = {
    "lossless": lambda: (fastbackend.pack_weight, [torch.randn(3, 16, 96).bfloat16()]),
    "plain": lambda: (fastbackend.pack_weight, [torch.randn(3, 16, 96).relu().bfloat16()]),
    "int4": lambda: (
        fastbackend.pack_int4,
        [random_codes("cpu", 3, 16, 96), torch.rand(3, 16, 3).bfloat16(), random_codes("cpu", 3, 16, 3)],
    ),
    "fp4 by expert": lambda: (fastbackend.pack_fp4, fp4_parts(3)),
    "fp4 by row": lambda: (fastbackend.pack_fp4, fp4_parts(3, 16)),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_holds_what_its_experts_would_alone(name):
    pack, parts = STACKS[name]()
    stack = pack(*parts, gated=True)
    assert (stack.shape, stack.is_plain) == ((3, 16, 96), name == "plain")
    for expert in range(3):
        alone = pack(*(part[expert] for part in parts)).unpack()
        assert_same_bits(stack.unpack()[expert], alone)
        assert_same_bits(stack.unpack(expert=expert), alone)
    with pytest.raises(ValueError, match="expert must be an index"):
        stack.unpack(expert=3)
    with pytest.raises(ValueError, match=r"weight must be \[N, K\], got the experts"):
        fastbackend.linear(zeros(1, 96), stack)


def test_a_stack_is_refilled_in_place():
    first, second = torch.randn(2, 3, 16, 96).bfloat16()
    stack = fastbackend.pack_weight(first)
    assert fastbackend.pack_weight(second, out=stack) is stack
    assert_same_bits(stack.unpack(), second)


def test_packers_refuse_bad_stacks():
    with pytest.raises(ValueError, match="weight must have a multiple of 8 rows for each expert"):
        fastbackend.pack_weight(zeros(2, 12, 64))
    with pytest.raises(ValueError, match=r"scales must be \[3, 16, groups\]"):
        fastbackend.pack_int4(random_codes("cpu", 3, 16, 96), zeros(16, 3, 3))
    with pytest.raises(ValueError, match=r"global_scale must have one element or the shape \[3\] or \[3, 16\]"):
        fastbackend.pack_fp4(*fp4_parts(16))
