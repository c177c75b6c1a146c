"""The self-test's calls of `route` and `experts`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastbackend import experts, pack_fp4, pack_int4, pack_weight, route

if TYPE_CHECKING:
    from fastbackend.doctor.families import Results, Rig

_COUNT, _HIDDEN, _INNER, _CHOSEN = 8, 256, 128, 2
_SHAPES = (_COUNT, 2 * _INNER, _HIDDEN), (_COUNT, _HIDDEN, _INNER)


def _logits(rig: "Rig", tokens: int, count: int) -> Tensor:
    """Far apart, so that rounding cannot change the choice."""
    return (torch.stack([rig.shuffled(count) for _ in range(tokens)]) / 4 - count / 8).to(rig.dtype)


def _layers(rig: "Rig") -> Iterator[tuple[str, list[Any], dict[str, Any]]]:
    plain = [rig.normal(*shape, std=shape[2] ** -0.5) for shape in _SHAPES]
    yield "16 bits", plain, {}
    if rig.dtype == torch.bfloat16:
        yield "packed", [pack_weight(weight) for weight in plain], {}
    codes = [rig.uint8(0, 16, *shape) for shape in _SHAPES]
    yield "INT4", [pack_int4(c, rig.normal(*c.shape[:2], c.shape[2] // 128, std=0.02)) for c in codes], {}
    fp4 = [pack_fp4(c, rig.uint8(120, 123, *c.shape[:2], c.shape[2] // 32), dtype=rig.dtype) for c in codes]
    biases = {"w13_bias": rig.normal(*_SHAPES[0][:2]), "w2_bias": rig.normal(*_SHAPES[1][:2])}
    yield "MXFP4 as gpt-oss", fp4, {"activation": "swigluoai", **biases}


def _e4m3_layer(rig: "Rig", tokens: int) -> Tensor:
    """x is ±1, and gate and up each pick one channel of it, so no value is near a tie when it is rounded to e4m3."""
    x = rig.normal(tokens, _HIDDEN).sign()
    picks = torch.stack([rig.shuffled(_HIDDEN)[: 2 * _INNER] for _ in range(_COUNT)])
    w13 = (picks[..., None] == torch.arange(_HIDDEN, device=x.device)).to(rig.dtype).to(torch.float8_e4m3fn)
    w2, bias = rig.normal(*_SHAPES[1]).to(w13.dtype), x.new_zeros(_SHAPES[0][:2])
    bias[:, :_INNER] = 32
    w13_scale, w2_scale = (torch.ones(count, n // 128, k // 128, device=x.device) for count, n, k in _SHAPES)
    w2_scale *= rig.uint8(1, 4, *w2_scale.shape) / 512
    choice = route(_logits(rig, tokens, _COUNT), _CHOSEN)
    return experts(x, w13, w2, *choice, w13_scale=w13_scale, w2_scale=w2_scale, w13_bias=bias)


def experts_family(rig: "Rig") -> "Results":
    weights, ids = route(_logits(rig, 5, 32), 4, scoring="sigmoid", groups=4, top_groups=2, scale=2.5)
    yield "route by groups, weights", weights
    yield "route by groups, ids", _one_hot(ids)
    for form, (w13, w2), options in _layers(rig):
        for tokens in 1, 300:
            choice = route(_logits(rig, tokens, _COUNT), _CHOSEN)
            yield f"{form}, {tokens} tokens", experts(rig.normal(tokens, _HIDDEN), w13, w2, *choice, **options)
    for tokens in 1, 300:
        yield f"e4m3, {tokens} tokens", _e4m3_layer(rig, tokens)


def _one_hot(ids: Tensor) -> Tensor:
    """An id that is off by one would be within the tolerance."""
    return (ids[..., None] == torch.arange(32, device=ids.device)).float()
