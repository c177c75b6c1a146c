"""A program for the first release (commit 71c63ff), with every public call and keyword. It must keep running as it is.

`signatures.txt` is from that commit's source.
"""

import inspect
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fastbackend as fb

E4M3 = torch.float8_e4m3fn
SIGNATURES = dict(line.split("(", 1) for line in Path(__file__).with_name("signatures.txt").read_text().splitlines())
pytestmark = pytest.mark.hopper


@pytest.fixture
def normal(device):
    torch.manual_seed(0)
    return lambda *shape, std=1: (std * torch.randn(shape, device=device)).bfloat16()


def assert_near(found, wanted, share=0.01):
    assert found.shape == wanted.shape
    assert (found.float() - wanted).norm() <= share * wanted.float().norm()


def gate(both):
    return F.silu(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1]


def real(quantized):
    values, scale = quantized.values.float(), quantized.scale
    return values * (scale.repeat_interleave(128, 1) if scale.dim() == 2 and scale.shape[1] > 1 else scale)


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters_keep_their_names_places_and_defaults(name):
    old = inspect.signature(eval(f"lambda {SIGNATURES[name][:-1]}: None", {"torch": torch})).parameters
    new = inspect.signature(attrgetter(name)(fb)).parameters
    assert name.split(".")[0] in fb.__all__
    positional = [key for key, parameter in old.items() if parameter.kind != parameter.KEYWORD_ONLY]
    assert list(new)[: len(positional)] == positional
    for key, parameter in new.items():
        if key in old:
            assert (parameter.kind, parameter.default) == (old[key].kind, old[key].default), key
        else:
            assert parameter.default is not parameter.empty, key
    assert old.keys() <= new.keys()


def test_linear_layers(normal):
    x, weight, bias = normal(2, 3, 64), normal(48, 64), normal(48)
    product = x.float() @ weight.float().T
    out, gated = x.new_empty(2, 3, 48), x.new_empty(2, 3, 24)
    assert fb.linear(x, weight, bias, constant_weight=True, out=out) is out
    assert fb.gated_linear(x, weight, constant_weight=True, out=gated) is gated
    assert_near(out, product + bias)
    assert_near(gated, gate(product))
    assert_near(fb.linear(x.half(), weight.half()), product)


def test_norms(normal):
    x, residual, weight = normal(5, 256), normal(5, 256), normal(256)
    total = x.float() + residual
    assert_near(fb.rms_norm(x, weight, 0.5), F.rms_norm(x.float(), [256], weight.float(), 0.5))
    normed, summed = fb.add_rms_norm(x, residual, weight, 0.5)
    assert_near(normed, F.rms_norm(total, [256], weight.float(), 0.5))
    assert_near(summed, total)
    for scale, block in (None, False), (None, True), (0.05, False):
        quantized, summed = fb.quantized_rms_norm(x, residual, weight, 0.5, scale, block=block)
        assert_near(real(quantized), normed, 0.05)
        assert_near(summed, total)
    assert_near(fb.quantized_rms_norm(x, None, weight, 0.5)[1], x)


@pytest.mark.parametrize("scale, block, shape", [(0.02, False, ()), (None, False, (5, 1)), (None, True, (5, 2))])
def test_fp8_linear_layers(normal, scale, block, shape):
    x, weight, bias = normal(5, 256), normal(128, 256).to(E4M3), normal(128).half()
    values, x_scale = quantized = fb.quantize(x, scale, block=block)
    assert isinstance(quantized, fb.Quantized) and (values.dtype, x_scale.shape) == (E4M3, shape)
    assert_near(real(quantized), x, 0.05)
    scales = x_scale, x_scale.new_full((1, 2) if block else (128,) if shape else (), 0.1)
    product, out = 0.1 * real(quantized) @ weight.float().T, bias.new_empty(5, 128)
    options = {"out_dtype": torch.float16, "constant_weight": True}
    assert fb.scaled_linear(values, weight, *scales, bias, **options, out=out) is out
    assert_near(out, product + bias)
    assert_near(fb.scaled_gated_linear(values, weight, *scales, **options, out=bias.new_empty(5, 64)), gate(product))
    rounded = fb.scaled_gated_linear(values, weight, *scales, out_scale=x_scale.new_full((1,), 0.5))
    assert rounded.dtype == E4M3
    assert_near(0.5 * rounded.float(), gate(product), 0.05)


def attend(q, k, v, causal=True, scale=0.125, window=None, softcap=None, sinks=None):
    """One request's output and LSE."""
    k, v = (part.float().repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    logits = scale * torch.einsum("qhd,khd->qhk", q.float(), k)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    places = torch.arange(len(k), device=q.device)
    age = places[-len(q) :, None, None] - places
    logits = logits.masked_fill(((age < 0) & causal) | (age.abs() >= (window or len(k))), -torch.inf)
    lse = logits.logsumexp(-1) if sinks is None else logits.logsumexp(-1).logaddexp(sinks.float())
    return torch.einsum("qhk,khd->qhd", (logits - lse[..., None]).exp(), v), lse


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
@pytest.mark.parametrize("causal", [True, False])
def test_a_step_of_attention(normal, device, dtype, causal):
    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    q, k, v, angles = normal(3, 4, 64), normal(23, 2, 64), normal(23, 2, 64), normal(32, 32).float()
    caches = torch.zeros(2, 4, 16, 2, 64, dtype=dtype, device=device).unbind()
    scales, share = ({"k_scale": 0.5, "v_scale": 0.25}, 0.1) if dtype == E4M3 else ({}, 0.02)
    table, positions = integers([3, 1]), torch.arange(23, device=device)
    slots = 16 * table[0, positions // 16].long() + positions % 16

    def rotated(x):
        turned = torch.complex(*x.float().chunk(2, -1)) * (1j * angles[20:23, None]).exp()
        return torch.cat([turned.real, turned.imag], -1)

    wanted_q, wanted_k = rotated(q), torch.cat([k[:20], rotated(k[20:])])
    fb.write_kv(k[:20], v[:20], *caches, slots[:20], **scales)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    fb.rope_write_kv(q, k[20:], v[20:], positions[20:], cos_sin, *caches, slots[20:], **scales)
    assert_near(q, wanted_q)

    lengths, mask = (integers(0, 3), integers(23)), {"causal": causal, "window": 12}
    options = mask | {"scale": 0.2, "softcap": 3.0, "sinks": normal(4)}
    wanted, wanted_lse = attend(wanted_q, wanted_k, v, **options)
    plan = fb.AttentionPlan.empty(max_tokens=8, max_requests=2, num_heads=4, head_size=64, device=device)
    assert (
        fb.plan_attention(*lengths, num_tokens=3, num_heads=4, num_kv_heads=2, head_size=64, **mask, out=plan) is plan
    )
    assert isinstance(plan.work, torch.Tensor) and isinstance(plan.scratch, torch.Tensor)
    batch, out = (q, *caches, table, *lengths), torch.empty_like(q)
    found, lse = fb.paged_attention(*batch, **options, **scales, plan=plan, out=out, return_lse=True, max_query_len=3)
    assert found is out
    assert_near(out, wanted, share)
    assert_near(lse, wanted_lse, share)
    rounded = fb.paged_attention(*batch, **options, **scales, out_scale=lse.new_full((1,), 0.5))
    assert rounded.dtype == E4M3
    assert_near(0.5 * rounded.float(), wanted, 0.12)

    dense = ((part / scales.get(name, 1)).to(dtype)[None] for part, name in ((wanted_k, "k_scale"), (v, "v_scale")))
    found, lse = fb.attention(q[None], *dense, **options, **scales, return_lse=True)
    assert_near(found, wanted[None], share)
    assert_near(lse, wanted_lse[None], share)


def test_batch_invariance_and_launch_counts(normal, device):
    x, weight, before = normal(300, 512), normal(64, 512), fb.launch_counts().get("gemm", 0)
    assert fb.is_batch_invariant() is False
    fb.set_batch_invariant(True)
    try:
        assert fb.is_batch_invariant() is True
        alone, among = fb.linear(x[:1], weight), fb.linear(x, weight)[:1]
    finally:
        fb.set_batch_invariant(False)
    assert_near(alone, among, 0 if device == "cuda" else 0.01)
    assert fb.launch_counts().get("gemm", 0) - before == (2 if device == "cuda" else 0)
