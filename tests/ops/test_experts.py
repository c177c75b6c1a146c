"""`experts`, in every format."""

import pytest
import torch

import fastbackend
from fastbackend.ops.experts_config import ExpertsConfig

from .compare import Failures, assert_same_bits, assert_values
from .graphs import assert_every_run_gives, capture
from .memory import E4M3, assert_padding_untouched, padded
from .mixtures import FORMATS, FP8, GATES, PACKED, PLAIN, Mixture, random_ids

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("poisoned_outputs")]
each_format = pytest.mark.parametrize("form", FORMATS, ids=str)
each_family = pytest.mark.parametrize("form", [PLAIN[0], FP8[0], PACKED[4]], ids=str)


@each_format
def test_agrees_with_every_expert_on_every_token(device, form):
    layer = Mixture(device, form, hidden=264, inner=136)
    for tokens in (1, 37) if device == "cpu" else (1, 2, 37, 150, 1000):
        inputs = layer.inputs(tokens, k=3)
        out = padded((tokens, layer.hidden), form.dtype, device)
        assert layer.run(*inputs, out=out) is out
        layer.check(out, layer.expected(*inputs), f"{tokens} tokens")
        assert_padding_untouched(out)


@each_family
@pytest.mark.parametrize("activation", GATES)
@pytest.mark.parametrize("weight_input", [False, True])
def test_activations_biases_and_weighted_inputs(device, form, activation, weight_input):
    layer = Mixture(device, form, activation=activation, biased=True)
    for tokens in (9,) if device == "cpu" else (1, 9, 700):
        inputs = layer.inputs(tokens)
        layer.check(layer.run(*inputs, weight_input=weight_input), layer.expected(*inputs, weight_input))


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("options", [{}, {"hidden": 1088, "inner": 800, "biased": True}], ids=["short", "long"])
def test_every_kernel_gives_the_same_bits(form, options):
    """The first expert has several bands of tiles, and the last few tokens or none."""
    layer, failures = Mixture("cuda", form, **options), Failures()
    for tokens in 3, 2500:
        inputs = layer.inputs(tokens, skew=0.9)
        first = layer.run(*inputs, layer.configs()[0])
        failures.run(f"{tokens} tokens", layer.check, first, layer.expected(*inputs))
        for config in layer.configs():
            failures.run(f"{tokens} tokens, {config}", assert_same_bits, layer.run(*inputs, config), first)
    failures.assert_none()


@pytest.mark.gpu
@pytest.mark.parametrize("form", PLAIN, ids=str)
def test_tiles_of_every_width(form):
    layer = Mixture("cuda", form, count=18)
    counts = torch.tensor([1, *range(16, 273, 16)], device="cuda")
    ids = torch.arange(18, device="cuda").repeat_interleave(counts).int()[:, None]
    x, weights, _ = layer.inputs(len(ids), k=1)
    for config in layer.configs():
        layer.check(layer.run(x, weights, ids, config), layer.expected(x, weights, ids), str(config))


@pytest.mark.gpu
@each_family
def test_a_token_has_the_same_bits_in_any_batch(form):
    layer = Mixture("cuda", form)
    inputs = layer.inputs(900)
    whole = layer.run(*inputs)
    for tokens in 1, 40:
        assert_same_bits(layer.run(*(tensor[:tokens] for tensor in inputs)), whole[:tokens])


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "k", "tokens"), [(1, 1, 50), (257, 9, 300), (1024, 32, 2100)])
def test_counts_of_experts(count, k, tokens):
    layer = Mixture("cuda", PLAIN[0], count=count, hidden=64, inner=32)
    inputs = layer.inputs(tokens, k)
    layer.check(layer.run(*inputs), layer.expected(*inputs))


@pytest.mark.gpu
@each_family
def test_more_ctas_than_the_gpu_runs_at_once(form):
    layer = Mixture("cuda", form)
    inputs = layer.inputs(2000)
    assert_same_bits(layer.run(*inputs, ExpertsConfig(16, 64, 600, False, 64, 600, False)), layer.run(*inputs))


@pytest.mark.gpu
@each_family
@pytest.mark.parametrize("tokens", [1, 4, 32, 600])
def test_a_graph_replays_any_routing(form, tokens):
    layer = Mixture("cuda", form)
    x, weights, ids = layer.inputs(tokens)
    graph, out = capture(lambda: layer.run(x, weights, ids, constant_weight=True))
    for new in random_ids("cuda", tokens, 6, 2, skew=2), torch.full_like(ids, 5), torch.full_like(ids, -1), ids.clone():
        ids.copy_(new)
        graph.replay()
        layer.check(out, layer.expected(x, weights, ids))


@pytest.mark.gpu
@each_family
@pytest.mark.parametrize("tokens", [1, 4, 32, 600])
def test_a_chain_of_layers_gives_the_same_bits_every_time(form, tokens, monkeypatch):
    monkeypatch.undo()  # poisoning would put a kernel between the layers
    layer = Mixture("cuda", form, activation="swigluoai")
    start = layer.inputs(tokens)[0]

    def chain(between=lambda: None):
        x = start.clone()
        for _ in range(4):
            layer.run(x, *fastbackend.route(x[:, :6], 2), out=x, constant_weight=True)
            between()
        return [x]

    assert_every_run_gives(chain(torch.cuda.synchronize), chain, 100)


@each_family
def test_expert_map(device, form):
    layer = Mixture(device, form, count=3, biased=True)
    x, weights, _ = layer.inputs(40, k=3)
    ids = random_ids(device, 40, 10, 3) - 1
    expert_map = torch.tensor([-1, 2, -1, 0, 3, -1, -1, 1], dtype=torch.int32, device=device)
    local = torch.tensor([-1, -1, 2, -1, 0, -1, -1, -1, 1, -1], device=device)[ids + 1]
    whole = layer.run(x, weights, ids, expert_map=expert_map)
    layer.check(whole, layer.expected(x, weights, local))
    for token in range(10) if device == "cuda" else ():
        alone = (tensor[token : token + 1] for tensor in (x, weights, ids))
        assert_same_bits(layer.run(*alone, expert_map=expert_map), whole[token : token + 1])


@pytest.mark.parametrize("tokens", [1, 33])
def test_out_may_be_x(device, tokens):
    layer = Mixture(device, PLAIN[0])
    x, *routing = layer.inputs(tokens)
    assert_same_bits(layer.run(x, *routing), layer.run(x, *routing, out=x))


def test_no_tokens(device):
    layer = Mixture(device, PLAIN[0])
    x, weights, ids = layer.inputs(1)
    assert layer.run(x[:0], weights[:0], ids[:0]).shape == (0, layer.hidden)


def test_one_weight_packed_and_the_other_plain(device):
    layer = Mixture(device, PACKED[0])
    layer.w2 = layer.w2.unpack()
    inputs = layer.inputs(20)
    layer.check(layer.run(*inputs), layer.expected(*inputs))


@each_family
def test_a_nan_stays_in_its_token(device, form):
    layer = Mixture(device, form, activation="swigluoai")
    x, *routing = layer.inputs(20)
    clean = layer.run(x, *routing)
    x[7, 3] = torch.nan
    out = layer.run(x, *routing)
    assert out[7].isnan().all()
    out[7] = clean[7]
    assert_same_bits(out, clean)


def constant_experts(device, outputs, tokens, dtype=torch.bfloat16):
    """x, w13, w2 and scales, where each expert gives its entry of `outputs`. A gate of 32 passes silu unchanged."""
    w13 = torch.full((len(outputs), 256, 256), 1 / 8, device=device)
    w13[:, 128:] = 1 / 256
    w2 = torch.tensor(outputs, device=device).view(-1, 1, 1).expand(-1, 256, 128) / 4096
    x = torch.ones(tokens, 256, dtype=torch.bfloat16, device=device)
    scales = {"w13_scale": x.new_ones(1).float(), "w2_scale": x.new_full((1,), 2**-12).float()} if dtype == E4M3 else {}
    return x, w13.to(dtype), (w2 * (4096 if scales else 1)).to(dtype).contiguous(), scales


each_type = pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=["bf16", "e4m3"])


@each_type
def test_skipped_experts_add_nothing(device, dtype):
    x, w13, w2, scales = constant_experts(device, [1.0, 2, 3, 4], 3, dtype)
    ids = torch.tensor([[3, -1], [-1, -1], [4, 1 << 30]], dtype=torch.int32, device=device)
    weights = torch.tensor([[0.5, 0.5], [0.5, 0.5], [torch.nan, torch.inf]], device=device)
    assert_values(fastbackend.experts(x, w13, w2, weights, ids, **scales), [[2], [0], [0]])
    for token, value in enumerate([2, 0, 0]):
        assert_values(fastbackend.experts(x[:1], w13, w2, weights[token, None], ids[token, None], **scales), value)


@each_type
@pytest.mark.parametrize("most", [8, 16, 32])
def test_experts_with_fewer_tokens_than_a_tile(device, dtype, most):
    ids = torch.tensor([1, *[2] * most, 3, 3, 3], dtype=torch.int32, device=device)[:, None]
    x, w13, w2, scales = constant_experts(device, [1.0, 2, 3, 4], len(ids), dtype)
    assert_values(fastbackend.experts(x, w13, w2, torch.ones_like(ids).float(), ids, **scales), ids + 1)


@pytest.mark.parametrize("k", [1, 2])
def test_the_routed_scale_applies_once_and_spares_a_shared_expert(device, k):
    x, w13, w2, _ = constant_experts(device, [2.0, 2, 2, 2, 1], 5)
    weights, ids = fastbackend.route(torch.randn(5, 4, device=device), k, scoring="sigmoid", scale=2.5)
    weights, ids = torch.cat([weights, weights.new_ones(5, 1)], 1), torch.cat([ids, ids.new_full((5, 1), 4)], 1)
    assert_values(fastbackend.experts(x, w13, w2, weights, ids), 6)
