"""`paged_attention` and `attention` on random inputs."""

import random

import pytest
import torch

import fastbackend
from fastbackend.ops.chips import max_head_size

from .batches import LAYOUTS, LSE_SLACK, Batch, dense_attention, skip_if_only_hopper_takes
from .compare import DTYPES, Expected, assert_same_bits, name_of
from .memory import poisoned

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

# Requests as (queries, keys). The planner cuts the few long requests of SPLIT along their keys.
MIXED = [(1, 1), (1, 130), (70, 70), (0, 20), (3, 257), (5, 2), (2, 0), (33, 161)]
SPLIT = [(1, 9001), (3, 4099), (1, 5), (40, 3000)]
SIZES = [64, 128, 256, 96, 80]
OPTIONS = [
    {"causal": False},
    {"window": 1},
    {"window": 50},
    {"window": 128},
    {"window": 2500},
    {"window": 2**31 - 1},
    {"window": 20, "causal": False},
    {"window": 2500, "causal": False},
    {"scale": 0.3},
    {"softcap": 1.5},
    {"softcap": 30.0, "scale": 1.0, "window": 100},
]


@pytest.fixture(
    params=[
        pytest.param(("cpu", MIXED), id="cpu"),
        pytest.param(("cuda", MIXED), id="cuda-mixed", marks=pytest.mark.gpu),
        pytest.param(("cuda", SPLIT), id="cuda-split", marks=pytest.mark.gpu),
    ]
)
def where(request):
    return request.param


@pytest.mark.parametrize(
    "requests",
    [
        pytest.param([(1, 1)], id="one_key"),
        pytest.param([(1, 128)], id="one_tile"),
        pytest.param([(1, keys) for keys in (15, 16, 17, 63, 64, 65, 127, 129, 255, 256, 257)], id="decode"),
        pytest.param([(queries, 125 + queries) for queries in range(2, 9)], id="speculative"),
        pytest.param([(tokens, tokens) for tokens in (15, 16, 17, 32, 33, 128, 129)], id="prefill"),
        pytest.param([(64, 192), (50, 300)], id="chunked_prefill"),
        pytest.param([(150, 20), (0, 0), (0, 9), (1, 3)], id="more_queries_than_keys"),
    ],
)
def test_kinds_of_batch(device, requests):
    Batch(device, requests, padding=3).check()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(
    ("requests", "heads"),
    [
        pytest.param([(1, 40000)], (8, 1), id="one_kv_head"),
        pytest.param([(1, 20000)] + [(1, 40)] * 63, (32, 8), id="one_long_among_short"),
        pytest.param([(1, 1500), (1, 700), (2, 100)] * 100, (32, 8), id="many_decodes"),
        pytest.param([(2050, 2050)], (16, 4), id="long_prefill"),
        pytest.param([(1500, 1500)], (1, 1), id="prefill_of_one_head"),
        pytest.param([(1, 2000)] * 30 + [(700, 3000), (513, 513)], (16, 4), id="serving_step"),
        pytest.param([(1, 3), (2, 17), (0, 0)] * 1100, (4, 2), id="thousands_of_requests"),
    ],
)
def test_large_batches(requests, heads, size):
    Batch("cuda", requests, heads, size, padding=130).check()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("size", [*SIZES, 8, 40, 136, 192])
def test_head_sizes(where, size, dtype):
    Batch(*where, heads=(4, 2), size=size, dtype=dtype, padding=2).check()


@pytest.mark.parametrize(
    "heads", [(3, 3), *((2 * ratio, 2) for ratio in (2, 3, 4, 5, 6, 7, 8, 12, 16)), (71, 1), (160, 1)], ids=name_of
)
def test_group_sizes(where, heads):
    Batch(*where, heads=heads, size=64, padding=2).check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("page", "size"), [(16, 96), (32, 256), (64, 64), (128, 128), (256, 128), (256, 256)])
def test_pages_and_layouts(where, page, size, layout):
    Batch(*where, heads=(4, 2), size=size, page=page, layout=layout).check()


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("options", OPTIONS, ids=name_of)
def test_options(where, options, size):
    Batch(*where, heads=(6, 2), size=size, **options).check()


@pytest.mark.parametrize("dtype", [torch.float32, *DTYPES], ids=name_of)
@pytest.mark.parametrize("options", [{}, {"window": 9, "softcap": 5.0}], ids=name_of)
def test_sinks(where, options, dtype):
    sinks = torch.tensor([-torch.inf, -100, -2, 0, 3, 8, 12, 100], dtype=dtype, device=where[0])
    Batch(*where, size=64, padding=2, sinks=sinks, **options).check()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(("first", "last"), [(0, 6), (0, 40), (-300, 300), (40, 0), (-300, -290)])
def test_logits_that_drift_along_the_keys(where, first, last, dtype):
    """Rising logits force rescaling at different steps in different rows; very low ones underflow a fixed maximum."""
    batch = Batch(*where, size=64, dtype=dtype, scale=1.0)
    ramp = first + (last - first) * batch.position / batch.position.max()
    batch.store(k=ramp * (torch.arange(64, device=batch.device) == 0))
    # Powers of two keep PyTorch's logits exact, and so the tolerance tight.
    batch.q[..., 0] = 0.5 ** torch.randint(4, batch.q.shape[:2], device=batch.device)
    batch.check()


def test_unused_block_table_entries_are_ignored(where):
    batch = Batch(*where, window=70)
    wide = poisoned((len(batch.block_table), batch.block_table.shape[1] + 3), torch.int32, batch.device)
    expected = list(batch.results())
    batch.block_table = wide[:, :-3].copy_(batch.block_table.masked_fill(batch.block_table == 0, 2**31 - 1))
    for (label, out, _), (_, wanted, _) in zip(batch.results(), expected, strict=True):
        assert_same_bits(out, wanted, label)


def test_defaults_need_no_plan_output_or_hint(where):
    batch = Batch(*where)
    batch.expected()[0].check(fastbackend.paged_attention(**batch.tensors()))


def test_plan_serves_many_layers_and_steps(where):
    device, requests = where
    first, second = Batch(device, requests), Batch(device, requests, page=64)
    plan = first.plan(sharing=False)
    first.check(plan)
    second.check(plan)
    memory = plan.work.data_ptr(), plan.scratch.data_ptr()
    smaller = Batch(device, [(2, 300), (1, 7)], heads=(4, 4), size=64, window=200)
    assert smaller.plan(out=plan) is plan
    assert (plan.work.data_ptr(), plan.scratch.data_ptr()) == memory
    smaller.check(plan)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_batches(seed):
    rng = random.Random(seed)

    def up_to(limit):
        return int((limit + 1) ** rng.random())

    requests = [(up_to(300) - (rng.random() < 0.1), up_to(6000) - (rng.random() < 0.1)) for _ in range(up_to(12))]
    kv_heads = up_to(4)
    setup = {
        "heads": (kv_heads * rng.randint(1, 16), kv_heads),
        "size": rng.choice(SIZES),
        "page": 16 << rng.randrange(5),
        "layout": rng.choice(LAYOUTS),
        "dtype": rng.choice(DTYPES),
        "padding": up_to(100) - 1,
        "causal": rng.random() < 0.7,
        "window": rng.choice([None, up_to(4000)]),
        "softcap": rng.choice([None, None, 4.0]),
    }
    print(requests, setup)
    Batch("cuda", requests, **setup).check()


@pytest.mark.parametrize("options", [{}, {"causal": False}, {"window": 30, "softcap": 3.0, "scale": 0.2}], ids=name_of)
@pytest.mark.parametrize(
    ("batch", "tokens", "keys", "size"), [(1, 1, 1, 64), (3, 77, 77, 128), (2, 5, 1301, 80), (2, 131, 9, 256)]
)
def test_dense(device, batch, tokens, keys, size, options):
    skip_if_only_hopper_takes(size, device)
    q = torch.randn(batch, tokens, 6, size, dtype=torch.bfloat16, device=device)
    k, v = poisoned((2, batch, keys + 5, 2, size), q.dtype, device)[:, :, :keys].normal_()
    options = {**options, "sinks": torch.randn(6, device=device)} if "window" in options else options
    exact = dense_attention(q.double(), k.double(), v.double(), **options)
    plain = dense_attention(q, k, v, **options)
    out, lse = fastbackend.attention(q, k, v, return_lse=True, **options)
    Expected(exact[0], plain[0]).check(out, "out [batch, token, head, channel]")
    Expected(exact[1], plain[1], LSE_SLACK).check(lse, "lse [batch, token, head]")
    assert_same_bits(fastbackend.attention(q, k, v, **options), out)


@pytest.mark.gpu
def test_a_head_too_large_for_this_gpu_is_refused():
    largest = max_head_size(torch.cuda.get_device_capability())
    q = torch.zeros(1, 1, 1, largest + 8, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(ValueError, match=f"head_size .* up to {largest}"):
        fastbackend.attention(q, q, q)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("size", [72, 80, 88, 96])
@pytest.mark.parametrize("requests", [MIXED, SPLIT], ids=["mixed", "split"])
def test_heads_up_to_96_ignore_what_shared_memory_held(requests, size, dtype):
    """Their kernel loads nothing into the channels that the call before has left NaN in, on every SM."""
    batch, before = Batch("cuda", requests, (6, 2), size, dtype=dtype, padding=3), Batch("cuda", [(512, 512)] * 16)
    before.store(k=torch.nan, v=torch.nan)
    batch.check()
    clean, plan = batch.run(max_query_len=1 << 20)[0], batch.plan()
    assert before.run()[0].isnan().all()
    assert_same_bits(batch.run(plan=plan, max_query_len=1 << 20)[0], clean)
