"""One valid call of each op, for the tests of what all ops promise."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastbackend

from .batches import Batch
from .memory import E4M3
from .mixtures import FP8, PACKED, PLAIN, Mixture
from .narrow import Format, random_weight


class Call:
    """An op and its keyword arguments. `writes` names those that it changes in place."""

    def __init__(self, op, writes=(), **arguments):
        self.op, self.writes, self.arguments = op, writes, arguments
        self.tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        self._initial = {name: arguments[name].clone() for name in writes}

    def reset(self):
        for name, initial in self._initial.items():
            self.arguments[name].copy_(initial)

    def run(self, op=None):
        """Everything that the op returns or changes. The changed tensors are copied, since the next run reuses them."""
        result = (op or self.op)(**self.arguments)
        returned = [] if result is None else tree_leaves(result)
        return [*(tensor for tensor in returned if tensor is not self.arguments.get("out")), *self._written()]

    def reset_and_run(self, op=None):
        self.reset()
        return self.run(op)

    def _written(self):
        return [self.arguments[name].clone() for name in self.writes]


def _random(device, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def linear(device, m=16, n=256, k=256):
    x, weight, bias, out = (_random(device, *shape) for shape in ((m, k), (n, k), (n,), (m, n)))
    return Call(fastbackend.linear, ["out"], x=x, weight=weight, bias=bias, out=out)


def gated_linear(device):
    return Call(fastbackend.gated_linear, x=_random(device, 16, 256), weight=_random(device, 512, 256))


def packed_linear(form, device, m=16, n=256, k=256):
    call = linear(device, m, n, k)
    return Call(call.op, call.writes, **call.arguments | {"weight": random_weight(device, n, k, form)[0]})


def packed_gated_linear(form, device, m=16):
    return Call(fastbackend.gated_linear, x=_random(device, m, 256), weight=random_weight(device, 512, 256, form)[0])


def paged_attention(device, requests=((1, 40), (20, 150), (2, 2)), planned=False, **options):
    batch = Batch(device, requests, layout="separate", padding=1)
    if planned:
        options["plan"] = batch.plan()
    sinks, out = torch.randn(8, device=device), _random(device, *batch.q.shape)
    return Call(
        fastbackend.paged_attention, ["out"], **batch.tensors(), sinks=sinks, out=out, return_lse=True, **options
    )


def attention(device):
    k, v = (_random(device, 2, 50, 2, 64) for _ in range(2))
    return Call(fastbackend.attention, q=_random(device, 2, 33, 4, 64), k=k, v=v)


def _cache_arguments(device):
    rows = {name: _random(device, 6, 2, 64) for name in ("k", "v")}
    caches = {name: _random(device, 3, 16, 2, 64) for name in ("k_cache", "v_cache")}
    return {**rows, **caches, "slots": torch.tensor([5, 40, -1, 17, 18, 47], device=device)}


def write_kv(device):
    return Call(fastbackend.write_kv, ["k_cache", "v_cache"], **_cache_arguments(device))


def rope_write_kv(device):
    rotary = {"positions": torch.arange(3, 9, device=device), "cos_sin": _random(device, 10, 64)}
    q = _random(device, 6, 4, 64)
    return Call(fastbackend.rope_write_kv, ["q", "k_cache", "v_cache"], q=q, **rotary, **_cache_arguments(device))


def normed_rope_write_kv(device):
    call = rope_write_kv(device)
    changes = {name: _random(device, 64) for name in ("q_weight", "k_weight")} | {
        "cos_sin": _random(device, 10, 32),
        "positions": torch.randint(10, (3, 6), device=device),
        "position_rows": torch.arange(16, dtype=torch.int32, device=device) % 3,
    }
    return Call(call.op, call.writes, **call.arguments | changes, normalize_v=True, eps=1e-5, weight_offset=1.0)


def rms_norm(device):
    return Call(fastbackend.rms_norm, x=_random(device, 5, 576), weight=_random(device, 576), eps=1e-5)


def add_rms_norm(device):
    return Call(fastbackend.add_rms_norm, residual=_random(device, 5, 576), **rms_norm(device).arguments)


def two_norms(device):
    arguments = add_rms_norm(device).arguments
    return Call(fastbackend.add_rms_norm, **arguments, input_weight=_random(device, 576), weight_offset=1.0)


def _scale(device, *shape):
    return 0.5 + torch.rand(shape, device=device)


def scaled_linear(device, m=16, n=256, k=256, blocks=False):
    call = linear(device, m, n, k)
    operands = {name: call.arguments[name].to(E4M3) for name in ("x", "weight")}
    x_scale = _scale(device, m, k // 128 if blocks else 1)
    weight_scale = _scale(device, n // 128, k // 128) if blocks else _scale(device, n)
    return Call(
        fastbackend.scaled_linear, ["out"], **call.arguments | operands, x_scale=x_scale, weight_scale=weight_scale
    )


def scaled_gated_linear(device, m=16, n=256, **options):
    arguments = scaled_linear(device, m, n, blocks=True).arguments | options
    del arguments["bias"], arguments["out"]
    return Call(fastbackend.scaled_gated_linear, **arguments)


def quantize(device, **options):
    return Call(fastbackend.quantize, x=_random(device, 5, 576), **options)


def quantized_rms_norm(device):
    return Call(fastbackend.quantized_rms_norm, **add_rms_norm(device).arguments, scale=_scale(device, 1))


def with_e4m3_cache(make, device):
    call = make(device)
    caches = {name: call.arguments[name].to(E4M3) for name in ("k_cache", "v_cache")}
    return Call(call.op, call.writes, **call.arguments | caches, k_scale=_scale(device, 1), v_scale=_scale(device, 1))


def route(device):
    options = {"scoring": "sigmoid", "groups": 4, "top_groups": 2}
    return Call(fastbackend.route, logits=_random(device, 5, 32), k=3, bias=_random(device, 32), **options)


def experts(form, device, tokens=5, into=False):
    layer = Mixture(device, form, count=4, hidden=128, inner=64, biased=True)
    arguments = dict(zip(("x", "weights", "ids"), layer.inputs(tokens), strict=True), w13=layer.w13, w2=layer.w2)
    arguments |= layer.options | {"expert_map": torch.tensor([2, 0, -1, 3], dtype=torch.int32, device=device)}
    arguments |= {"out": _random(device, tokens, 128)} if into else {}
    dense = {name: value.contiguous() for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    return Call(fastbackend.experts, ["out"] if into else [], **arguments | dense)


CALLS = {
    "linear": linear,
    "gated_linear": gated_linear,
    "packed_linear": partial(packed_linear, Format("packed", "clustered")),
    "packed_int4_gated_linear": partial(packed_gated_linear, Format("int4", 128)),
    "route": route,
    "experts": partial(experts, PLAIN[0], into=True),
    "experts_e4m3": partial(experts, FP8[0]),
    "experts_fp4": partial(experts, PACKED[4]),
    "paged_attention": paged_attention,
    "planned_attention": partial(paged_attention, planned=True),
    "attention": attention,
    "write_kv": write_kv,
    "rope_write_kv": rope_write_kv,
    "normed_rope_write_kv": normed_rope_write_kv,
    "two_norms": two_norms,
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "e4m3_linear": scaled_linear,
    "e4m3_gated_linear": scaled_gated_linear,
    "e4m3_gated_to_blocks": partial(scaled_gated_linear, out_block=True),
    "e4m3_quantize": quantize,
    "e4m3_quantize_blocks": partial(quantize, block=True),
    "e4m3_rms_norm": quantized_rms_norm,
    "e4m3_attention": partial(with_e4m3_cache, partial(paged_attention, planned=True)),
    "e4m3_rope_write_kv": partial(with_e4m3_cache, rope_write_kv),
}
# Larger calls, which reach the kernels' other paths.
GPU_CALLS = {
    **CALLS,
    "split_linear": partial(linear, m=4, n=128, k=8192),
    "large_linear": partial(linear, m=1024, n=2048),
    "packed_large_linear": partial(packed_linear, Format("packed", "spread"), m=1024, n=2048, k=1024),
    "packed_int4_split_linear": partial(packed_linear, Format("int4-zeros", 64), m=4, n=128, k=8192),
    "packed_fp4_large_linear": partial(packed_linear, Format("fp4", 16), m=1024, n=2048, k=1024),
    "e4m3_large_linear": partial(scaled_linear, m=4096, n=2048),
    "e4m3_large_gated_to_blocks": partial(scaled_gated_linear, m=4096, n=2048, out_block=True),
    "experts_large_e4m3": partial(experts, FP8[0], tokens=1500),
    "split_attention": partial(paged_attention, requests=[(1, 5000), (2, 30)], planned=True, max_query_len=1),
    "prefill_attention": partial(paged_attention, requests=[(300, 2000)], planned=True, max_query_len=300),
}
_HOPPER_ONLY = (
    *(name for name in GPU_CALLS if name.startswith(("packed", "experts"))),
    "e4m3_linear",
    "e4m3_gated_linear",
    "e4m3_large_linear",
    "e4m3_gated_to_blocks",
    "e4m3_large_gated_to_blocks",
    "e4m3_attention",
)


def named(calls):
    """The names, as a test's parameters."""
    return [pytest.param(name, marks=[pytest.mark.hopper] if name in _HOPPER_ONLY else []) for name in calls]
