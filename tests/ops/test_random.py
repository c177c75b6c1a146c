"""Seeded random calls of every op, over shapes, strides, dtypes, page sizes and options.

A failure names its seed, and `run_case(op, device, seed)` repeats it alone.
"""

import random
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F

import fastbackend
from fastbackend.ops.chips import HOPPER, max_head_size
from fastbackend.ops.gemm_config import FORMATS
from fastbackend.ops.linear import run_gemm

from . import test_e4m3_gemm, test_e4m3_quantize, test_gemm, test_norm
from .batches import LAYOUTS, LSE_SLACK, Batch, dense_attention
from .compare import DTYPES, Expected, Failures
from .memory import E4M3, assert_padding_untouched, padded, padded_copy
from .mixtures import FP8, GATES, PLAIN, Mixture
from .narrow import FP4, INT4, LOSSLESS, Format, NarrowProduct
from .products import KINDS, SCALINGS, Product, ScaledProduct
from .test_attention_masks import masked
from .test_cache import Step
from .test_gemm_variants import legal_configs
from .test_packed_variants import configs_of
from .test_route import route_one
from .test_varlen import Sequences

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

CPU_CASES = 12


class Dice(random.Random):
    """On the CPU, every size has a smaller limit."""

    def __init__(self, seed, device):
        super().__init__(seed)
        self.on_gpu = device != "cpu"
        self.largest_head = max_head_size(torch.cuda.get_device_capability() if self.on_gpu else HOPPER)

    def size(self, limit):
        """From 1 to `limit`, evenly in the logarithm, and often at the edge of a tile."""
        limit = limit if self.on_gpu else int(limit**0.7)
        size = int((limit + 1) ** self.random())
        if self.random() < 0.25:
            size = (1 << size.bit_length() - 1) + self.randint(-1, 1)
        return min(max(size, 1), limit)

    def count(self, limit):
        """A size, or now and then 0."""
        return self.size(limit) if self.random() < 0.93 else 0

    def head_size(self, multiple=8):
        return self.choice([64, 128, self.largest_head, multiple * self.randint(1, self.largest_head // multiple)])

    def heads(self):
        kv_heads = self.size(8)
        return kv_heads * self.size(80 // kv_heads), kv_heads

    def attention_options(self, keys):
        logits = self.choice([{}, {}, {"softcap": self.choice([1.5, 30.0])}, {"scale": self.uniform(0.01, 0.2)}])
        return {"causal": self.random() < 0.7, "window": self.choice([None, self.randint(1, keys + 9)]), **logits}

    def sinks_dtype(self):
        return self.choice([None] * 4 + [torch.float32, *DTYPES])


def restride(q, layout):
    """A copy of `q` [..., tokens, heads, D] with poison between its rows."""
    if layout == "head_major":
        return padded_copy(q.transpose(-3, -2)).transpose(-3, -2)
    if layout == "fused":
        return padded_copy(q.flatten(-2), gap=2 * q.shape[-1]).unflatten(-1, q.shape[-2:])
    return padded_copy(q, gap=8 if layout == "gapped" else 0)


Q_LAYOUTS = ["packed", "fused", "gapped", "head_major"]


def random_sinks(heads, dtype, device):
    return None if dtype is None else 3 * torch.randn(heads, dtype=dtype, device=device)


def draw_paged_attention(dice):
    # The reference takes a pass for each kind of request, so the kinds are few and repeat.
    most_queries = dice.choice([1, 8, 300])
    kinds = [(dice.count(most_queries), dice.count(5000)) for _ in range(dice.randint(1, 3))]
    requests = [*kinds, *dice.choices(kinds, k=dice.size(12) - 1)]
    longest = max(1, *(keys for _, keys in kinds))
    # Any page size goes if each request has a single page.
    page = dice.choice([16, 16, 32, 64, 128, 256, 1024, longest + dice.randrange(3)])
    return {
        "requests": requests,
        "heads": dice.heads(),
        "size": dice.head_size(),
        "page": page,
        "layout": dice.choice(LAYOUTS),
        "q_layout": dice.choice(Q_LAYOUTS),
        "table_gap": dice.randrange(4),
        "dtype": dice.choice(DTYPES),
        "padding": dice.choice([0, dice.size(70)]) if any(queries for queries, _ in kinds) else 1,
        "sinks": dice.sinks_dtype(),
        "planned": dice.random() < 0.75,
        **dice.attention_options(longest),
    }


def check_paged_attention(device, requests, heads, q_layout, table_gap, sinks, planned, **setup):
    batch = Batch(device, requests, heads, sinks=random_sinks(heads[0], sinks, device), **setup)
    batch.q = restride(batch.q, q_layout)
    batch.block_table = padded_copy(batch.block_table, table_gap)
    if planned:
        batch.check()
    else:
        for name, expected, got in zip(("out", "lse"), batch.expected(), batch.run(), strict=True):
            expected.check(got, name)


def draw_e4m3_attention(dice):
    scales = {"k_scale": dice.uniform(0.3, 1.5), "v_scale": dice.uniform(0.3, 3)}
    return draw_paged_attention(dice) | {"size": dice.head_size(16), "cache_dtype": E4M3, **scales}


def draw_shared_attention(dice):
    """Groups of requests on a prefix, which may fork again and again, among strangers and maybe a prefill."""
    queries, longest = dice.choice([1, 1, 1, dice.size(8)]), 3000 if dice.on_gpu else 200
    common, prefixes = [0] * dice.randint(2, 96 if dice.on_gpu else 12), []

    def fork(members, start):
        keys = start + dice.randint(1, longest)
        prefixes.append((keys, members))
        for member in members:
            common[member] = keys
        if len(members) > 2 and dice.random() < 0.6:
            cut = dice.randint(2, len(members) - 1)
            for part in (members[:cut], members[cut:])[: dice.randint(1, 2)]:
                fork(part, keys)

    order, groups = dice.sample(range(len(common)), len(common)), dice.size(min(4, len(common) // 2))
    sharers = order[: dice.randint(max(2 * groups, len(order) * 3 // 4), len(order))]
    for group in range(groups):
        fork(sharers[group::groups], 0)
    owns = [dice.size(700) for _ in range(2)]
    requests = [(queries, keys + queries + dice.choice(owns)) for keys in common]
    if dice.random() < 0.3:
        requests[0] = (new := dice.size(200)), common[0] + new
    kv_heads = dice.size(4)
    return {
        "requests": requests,
        "prefixes": prefixes,
        "kind": dice.choice([None, None, None, "tree", "ranges"]),
        "seed": dice.randrange(1000),
        "chunk": dice.choice([None] * 5 + [dice.randint(1, 3 * longest)]),
        "window": dice.choice([None] * 5 + [dice.randint(1, 3 * longest)]),
        "heads": (kv_heads * dice.size(8), kv_heads),
        "size": dice.head_size(16),
        "page": dice.choice([16, 16, 64, 256]),
        "dtype": dice.choice(DTYPES),
        "cache_dtype": dice.choice([None, None, E4M3]),
        "softcap": dice.choice([None, None, 30.0]),
        "padding": dice.choice([0, dice.size(70)]),
    }


def check_masked_attention(device, kind, seed, chunk, **setup):
    (masked(device, kind=kind, seed=seed, chunk=chunk, **setup) if kind or chunk else Batch(device, **setup)).check()


def draw_masked_attention(dice):
    most_queries = dice.choice([1, 64, 400])
    counts = [dice.size(most_queries) for _ in range(dice.size(6))]
    return {
        "requests": [(queries, queries + dice.count(5000)) for queries in counts],
        "kind": dice.choice(["chunk", "ranges", "tree"]),
        "seed": dice.randrange(1000),
        "chunk": dice.choice([None, dice.size(3000)]),
        "window": dice.choice([None, dice.size(3000)]),
        "heads": dice.heads(),
        "size": dice.head_size(16),
        "page": dice.choice([16, 64, 256]),
        "dtype": dice.choice(DTYPES),
        "cache_dtype": dice.choice([None, None, E4M3]),
        "padding": dice.choice([0, dice.size(70)]),
    }


def draw_varlen_attention(dice):
    return {
        "lengths": [dice.size(1500), *(dice.count(700) for _ in range(dice.count(12)))],
        "heads": dice.heads(),
        "size": dice.head_size(),
        "dtype": dice.choice(DTYPES),
        "padding": dice.choice([0, dice.size(70)]),
        "options": dice.attention_options(300),
    }


def check_varlen_attention(device, options, **setup):
    Sequences(device, **setup).check(**options)


def draw_attention(dice):
    keys = dice.size(2000)
    return {
        "lengths": (dice.size(4), dice.size(300), keys),
        "heads": dice.heads(),
        "size": dice.head_size(),
        "layouts": dice.choices(Q_LAYOUTS, k=3),
        "dtype": dice.choice(DTYPES),
        "sinks": dice.sinks_dtype(),
        **dice.attention_options(keys),
    }


def check_attention(device, lengths, heads, size, layouts, dtype, sinks, **options):
    batch, tokens, keys = lengths
    shapes = (batch, tokens, heads[0], size), *[(batch, keys, heads[1], size)] * 2
    packed = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    options["sinks"] = random_sinks(heads[0], sinks, device)
    exact = dense_attention(*(tensor.double() for tensor in packed), **options)
    plain = dense_attention(*packed, **options)
    out, lse = fastbackend.attention(*map(restride, packed, layouts), return_lse=True, **options)
    Expected(exact[0], plain[0]).check(out, "out [batch, token, head, channel]")
    Expected(exact[1], plain[1], LSE_SLACK).check(lse, "lse [batch, token, head]")


def draw_linear(dice):
    rows = dice.choice([(dice.count(1200),)] * 5 + [(), (dice.size(4), dice.size(100))])
    return {
        # A lone output may cancel to nearly 0, and then has no neighbour to set its tolerance.
        "shape": (*rows, 3 + dice.size(5000), 8 * dice.size(600)),
        "kind": dice.choice(KINDS),
        "dtype": dice.choice(DTYPES),
        "gap": dice.choice([0, 8, 40]),
        "constant_weight": dice.random() < 0.5,
        "out": dice.choice(["new", "aligned", "unaligned"]),
    }


def check_linear(device, constant_weight, out, config=None, **setup):
    product = (NarrowProduct if "form" in setup else Product)(device, **setup)
    run = partial(test_gemm.run, product, constant_weight=constant_weight)
    if config:
        run = partial(
            run_gemm, product.x, product.weight, product.bias, product.gate, constant_weight, True, config=config
        )
    if out == "new":
        product.expected.check(run())
    else:
        product.check_into(lambda into: run(out=into), aligned=out == "aligned")


@cache
def gemm_configs():
    return [*legal_configs(shallow=True), *legal_configs(shallow=False)]


def draw_linear_with_any_config(dice):
    """A tuning table may give any sound config to any shape."""
    return draw_linear(dice) | {"config": dice.choice(gemm_configs())}


def draw_packed_linear(dice):
    case = draw_linear(dice) | {"form": dice.choice(dice.choice([LOSSLESS, INT4, FP4]))}
    del case["dtype"]
    return case


def draw_packed_linear_with_any_config(dice):
    case = draw_packed_linear(dice)
    return case | {"config": dice.choice(configs_of(FORMATS[case["form"].weights], shallow=dice.random() < 0.5))}


def draw_scaled_linear(dice):
    n = 3 + dice.size(5000)
    return {
        # Multiples of 64 rows have kernels of their own.
        "shape": (dice.size(1200), dice.choice([n, n + -n % 64]), 16 * dice.size(400)),
        "scaling": dice.choice([("block", "block"), ("row", "row"), tuple(dice.choices(SCALINGS, k=2))]),
        "kind": dice.choice(KINDS),
        "dtype": dice.choice(DTYPES),
    }


def check_scaled_linear(device, **setup):
    test_e4m3_gemm.check(ScaledProduct(device, **setup))


def draw_experts(dice):
    count = dice.size(64)
    return {
        "form": dice.choice(dice.choice([PLAIN, FP8, [Format("packed", "small")], INT4, FP4])),
        "count": count,
        # A row's root mean square sets its tolerance, so it needs a few elements. So does a packed weight.
        "hidden": 128 + dice.size(1200),
        "inner": 128 + dice.size(800),
        "activation": dice.choice(list(GATES)),
        "biased": dice.random() < 0.3,
        "routing": (dice.size(1500), dice.size(min(count, 8)), dice.choice([0, 0.1, 2])),
        "weight_input": dice.random() < 0.2,
        "skipped": dice.choice([0, 0, 0.3]),
        "constant_weight": dice.random() < 0.5,
    }


def check_experts(device, routing, weight_input, skipped, constant_weight, **setup):
    """Short calls are repeated on other tokens, since one rounding to e4m3 can move the mean error of a few."""
    layer, (tokens, k, skew) = Mixture(device, **setup), routing
    x, weights, ids = layer.inputs(tokens * -(-(64 if layer.form.weights == "fp8" else 4) // tokens), k, skew)
    ids[torch.rand(ids.shape, device=device) < skipped] = -1
    out = padded(x.shape, x.dtype, device)
    for first in range(0, len(x), tokens):
        rows = slice(first, first + tokens)
        inputs = x[rows], weights[rows].clone(), ids[rows].clone()
        layer.run(*inputs, out=out[rows], weight_input=weight_input, constant_weight=constant_weight)
    # Among this many narrow layers, the reference itself reaches 1.5 times the usual bounds.
    layer.check(out, layer.expected(x, weights, ids, weight_input), room=2.5)
    assert_padding_untouched(out)


def draw_route(dice):
    groups = dice.choice([1, dice.size(32)])
    size, top_groups = 1 + dice.size(1024 // groups - 1), dice.randint(1, groups)
    return {
        "shape": (dice.size(40), groups * size),
        "dtype": dice.choice([*DTYPES, torch.float32]),
        "k": dice.size(min(32, top_groups * size)),
        "biased": dice.random() < 0.4,
        "scoring": dice.choice(["softmax", "sigmoid"]),
        "renormalize": dice.random() < 0.5,
        "scale": dice.choice([1.0, 2.5]),
        **({"groups": groups, "top_groups": top_groups} if groups > 1 else {}),
    }


def check_route(device, shape, dtype, k, biased, **options):
    """The inputs are drawn on the CPU, so that a near tie which fp32 cannot settle shows there too."""
    logits, bias = torch.randn(shape).to(dtype), torch.randn(shape[1]) / 8 if biased else None
    on_device = padded_copy(logits.to(device), 3)
    weights, ids = fastbackend.route(on_device, k, bias=bias.to(device) if biased else None, **options)
    expected = [route_one(row, k, bias.tolist() if biased else None, **options) for row in logits.tolist()]
    assert ids.tolist() == [row for _, row in expected]
    torch.testing.assert_close(weights.cpu(), torch.tensor([row for row, _ in expected]), rtol=1e-5, atol=0)


def draw_write_kv(dice, multiple=8):
    tokens = dice.count(600)
    return {
        "shape": (tokens, *dice.heads(), dice.head_size(multiple)),
        "dtype": dice.choice(DTYPES),
        "layout": dice.choice(LAYOUTS),
        "page": dice.choice([1, 7, 16, 16, 64, 256]),
        "skips": tokens >= 8 and dice.random() < 0.5,
    }


def make_step(device, skips, **setup):
    step = Step(device, **setup)
    if skips:
        step.skip_some()
    return step


def check_write_kv(device, **setup):
    make_step(device, **setup).check_write()


def draw_rope_write_kv(dice):
    return draw_write_kv(dice, multiple=16) | {"table_dtype": dice.choice([None, torch.float32])}


def check_rope_write_kv(device, table_dtype, **setup):
    make_step(device, **setup).check_rope(table_dtype)


def draw_norms(dice):
    return {
        "shape": (dice.count(600), 8 * dice.size(2048)),
        "dtype": dice.choice(DTYPES),
        "scale": 10 ** dice.uniform(-2, 2),
        "eps": dice.choice([0.0, 1e-6, 1e-5, 0.1]),
    }


def check_norms(device, eps, **setup):
    test_norm.check(*test_norm.inputs(device, **setup), eps)


def draw_quantize(dice):
    return {
        "shape": (dice.size(600), 16 * dice.size(1024)),
        "dtype": dice.choice(DTYPES),
        "scaling": dice.choice(list(test_e4m3_quantize.SCALINGS.values())),
        "adds": dice.random() < 0.5,
    }


def check_quantize(device, shape, dtype, scaling, adds):
    x, residual = (test_e4m3_quantize.activations(device, shape, dtype) for _ in range(2))
    weight = torch.randn(shape[1], dtype=dtype, device=device)
    test_e4m3_quantize.assert_stands_for(fastbackend.quantize(x, **scaling), x.double(), **scaling)
    quantized, total = fastbackend.quantized_rms_norm(x, residual if adds else None, weight, 1e-5, **scaling)
    exact = x.double() + residual * adds
    Expected(exact, exact.to(dtype)).check(total, "sum")
    test_e4m3_quantize.assert_stands_for(quantized, F.rms_norm(exact, shape[1:], weight.double(), 1e-5), **scaling)


# How to draw a case, how to check it, and how many a GPU runs.
OPS = {
    "paged_attention": (draw_paged_attention, check_paged_attention, 650),
    "varlen_attention": (draw_varlen_attention, check_varlen_attention, 100),
    "attention": (draw_attention, check_attention, 150),
    "linear": (draw_linear, check_linear, 400),
    "linear_with_any_config": (draw_linear_with_any_config, check_linear, 300),
    "write_kv": (draw_write_kv, check_write_kv, 150),
    "rope_write_kv": (draw_rope_write_kv, check_rope_write_kv, 200),
    "norms": (draw_norms, check_norms, 200),
    "route": (draw_route, check_route, 100),
}
HOPPER_OPS = {
    "masked_attention": (draw_masked_attention, check_masked_attention, 200),
    "shared_attention": (draw_shared_attention, check_masked_attention, 80),
    "e4m3_attention": (draw_e4m3_attention, check_paged_attention, 150),
    "packed_linear": (draw_packed_linear, check_linear, 150),
    "packed_linear_with_any_config": (draw_packed_linear_with_any_config, check_linear, 150),
    "scaled_linear": (draw_scaled_linear, check_scaled_linear, 150),
    "quantize": (draw_quantize, check_quantize, 100),
    "experts": (draw_experts, check_experts, 150),
}
OPS |= HOPPER_OPS


def run_case(op, device, seed):
    draw, check, _ = OPS[op]
    case = draw(Dice(seed, device))
    torch.manual_seed(seed)
    try:
        check(device, **case)
    except AssertionError as error:
        raise AssertionError(f"{error}\n  in {case}") from error


@pytest.mark.parametrize("op", [pytest.param(op, marks=[pytest.mark.hopper] * (op in HOPPER_OPS)) for op in OPS])
def test_random_calls_match_the_reference(device, op):
    failures = Failures()
    for seed in range(CPU_CASES if device == "cpu" else OPS[op][2]):
        failures.run(f"{op} seed={seed}", run_case, op, device, seed)
    failures.assert_none()
