"""Inputs of the kinds that break attention kernels, mostly with results that can be worked out by hand."""

import math

import pytest
import torch

import fastbackend

from .batches import LSE_SLACK, Batch, hints
from .compare import assert_same_bits, assert_values, name_of
from .graphs import capture
from .memory import poison, poisoned

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

LLAMA = (32, 8)


def keys_cases(short, long):
    """A length for every device, and one at which the GPU splits the request."""
    on_gpu = [pytest.param("cuda", keys, marks=pytest.mark.gpu) for keys in (short, long)]
    return pytest.mark.parametrize(("device", "keys"), [("cpu", short), *on_gpu])


def assert_gives(batch, out, lse=None):
    """`out` and `lse` are one value, or one for each row of q."""
    __tracebackhide__ = True
    for label, got, got_lse in batch.results():
        assert_values(got, torch.tensor(out).view(-1, 1, 1), f"{label} out")
        if lse is not None:
            assert_values(got_lse, torch.tensor(lse).view(-1, 1), f"{label} lse", LSE_SLACK)


@pytest.mark.parametrize("page", [16, 128])
@keys_cases(17, 8209)
def test_nan_in_unused_slots(device, keys, page):
    assert_gives(Batch(device, [(1, keys)], LLAMA, page=page).flatten(v=1), 1, math.log(keys))


@pytest.mark.parametrize("freed", [False, True])
def test_window_edge(device, freed):
    batch = Batch(device, [(1, 40)], LLAMA, window=4 if freed else None)
    batch.options["window"] = 4
    assert_gives(batch.flatten(v=batch.position), 37.5, math.log(4))


@pytest.mark.gpu
def test_window_edge_of_a_split_request():
    batch = Batch("cuda", [(1, 9000)], LLAMA, window=4096)
    edges = (batch.position == 9000 - 4096) + 2 * (batch.position == 8999)
    assert_gives(batch.flatten(v=4096 * edges), 3, math.log(4096))


@pytest.mark.gpu
def test_pages_past_32_bit_offsets():
    batch = Batch("cuda", [(1, 32)], LLAMA).flatten(v=0)
    batch.k_cache, batch.v_cache = (batch.q.new_zeros(131080, 16, 8, 128) for _ in range(2))
    far = [65536, 131072]
    batch.block_table[0] = torch.tensor(far)
    slots = (batch.block_table.long().T * 16 + torch.arange(16, device="cuda")).flatten()
    k, v = (batch.q.new_full((32, 8, 128), value) for value in (2, 3))
    fastbackend.write_kv(k, v, batch.k_cache, batch.v_cache, slots)
    for cache, value in (batch.k_cache, 2), (batch.v_cache, 3):
        assert cache.flatten(1).amax(1).nonzero().flatten().tolist() == far
        assert_values(cache[far], value, "cache")
    assert_gives(batch, 3, math.log(32))


def test_rows_with_no_visible_key(device):
    batch = Batch(device, [(1, 0), (4, 2)], LLAMA)
    assert_gives(batch.flatten(v=batch.position + 1), [0, 0, 0, 1, 1.5], [-math.inf] * 3 + [0, math.log(2)])


@pytest.mark.parametrize("requests", [[(1, 0), (4, 0)], [(0, 0)], [(0, 7)], []], ids=name_of)
@pytest.mark.parametrize("padding", [0, 5])
def test_batch_with_nothing_to_do(device, requests, padding):
    batch = Batch(device, requests, LLAMA, padding=padding)
    poison(batch.q)
    assert_gives(batch, 0, -math.inf)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 1100])
def test_rows_that_are_empty_in_every_part_of_a_split(window):
    Batch("cuda", [(2100, 2050)], heads=(1, 1), window=window).check()


@keys_cases(1024, 16384)
def test_one_outstanding_key(device, keys):
    """Its logit is too small to force a rescale, so its weight goes into the second product above 1."""
    batch = Batch(device, [(1, keys)], (4, 1), scale=1 / 128)
    batch.q.fill_(1)
    batch.store(k=2.5 * (batch.position == keys // 2), v=64 * (batch.position == keys // 2))
    total = keys - 1 + math.exp(2.5)
    assert_gives(batch, 64 * math.exp(2.5) / total, math.log(total))


@pytest.mark.gpu
def test_long_sum_does_not_stall():
    assert_gives(Batch("cuda", [(1, 131072)], (4, 1)).flatten(v=1), 1, math.log(131072))


@pytest.mark.parametrize("queries", [1, 2])
def test_explicit_scale(device, queries):
    batch = Batch(device, [(queries, 2)], LLAMA, scale=1.0)
    batch.q.zero_()[..., 0] = 1
    batch.store(k=4 * batch.position, v=4 * batch.position)
    assert_gives(batch, [0, 3.928][-queries:])


@pytest.mark.parametrize("heads", [(40, 8), (24, 4), (28, 4), (96, 8), (64, 4)], ids=name_of)
def test_packed_rows_keep_their_causal_limit_and_kv_head(device, heads):
    batch = Batch(device, [(37, 37)], heads)
    batch.check()
    group = torch.arange(heads[1], device=device)[:, None]
    batch.flatten(v=batch.position + 8 * group)
    expected = torch.arange(37, device=device)[:, None, None] / 2 + 8 * group.repeat_interleave(heads[0] // heads[1], 0)
    for label, out, _ in batch.results():
        assert_values(out, expected, label)


@pytest.mark.parametrize("rows", [4, 1])
@keys_cases(40, 5000)
def test_strides_do_not_change_the_bits(device, keys, rows):
    batch = Batch(device, [(1, keys)] * rows, LLAMA, layout="separate")
    packed = list(batch.results())
    batch.q = poisoned((rows, 6144), batch.q.dtype, device)[:, :4096].unflatten(1, (32, 128)).copy_(batch.q)
    if rows == 1:
        batch.q = batch.q.as_strided(batch.q.shape, (3, 128, 1))
    gapped = poisoned((len(batch.k_cache), 2, 17, 8, 128), batch.q.dtype, device)[:, :, :16]
    batch.k_cache, batch.v_cache = gapped[:, 0].copy_(batch.k_cache), gapped[:, 1].copy_(batch.v_cache)
    for (label, out, lse), (_, packed_out, packed_lse) in zip(batch.results(), packed, strict=True):
        assert_same_bits(out, packed_out, f"{label} out")
        assert_same_bits(lse, packed_lse, f"{label} lse")


@pytest.mark.gpu
@pytest.mark.parametrize("hint", hints("cuda"))
def test_graph_padding_rows_are_zeroed(hint):
    batch = Batch("cuda", [(1, 5), (1, 9), (1, 17), (1, 1)], LLAMA).flatten(v=1)
    plan = batch.empty_plan()
    graph, (out, _) = capture(lambda: batch.run(plan=batch.plan(out=plan), max_query_len=hint))
    batch.seq_lens[3] = 0
    poison(batch.q[3])
    poison(out)
    graph.replay()
    assert_values(out, torch.tensor([1, 1, 1, 0]).view(4, 1, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [8, 992, 993, 1024])
def test_replay_follows_lengths_unlike_those_captured(requests):
    batch = Batch("cuda", [(1, 131072)] + [(1, 1)] * (requests - 1), LLAMA)
    short, skewed = [1] * requests, [131072, 1, 1, 1] + [0] * (requests - 4)
    batch.seq_lens.fill_(1)
    plan = batch.plan()
    graph, results = capture(lambda: [batch.run(plan=plan, max_query_len=hint) for hint in hints("cuda")])
    for lengths in skewed, short:
        batch.seq_lens.copy_(torch.tensor(lengths))
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        batch.plan(out=plan)
        graph.replay()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        expected_out, expected_lse = batch.expected()
        for hint, (out, lse) in zip(hints("cuda"), results, strict=True):
            expected_out.check(out, f"max_query_len={hint} seq_lens={lengths[:5]} out")
            expected_lse.check(lse, f"max_query_len={hint} seq_lens={lengths[:5]} lse")


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [1, 33, 528, 1024])
def test_dirty_scratch_of_the_declared_size(requests):
    batch = Batch("cuda", [(1, 3072)], (64, 4), size=256)
    # The requests share their pages, each in its own order, to keep the cache small.
    batch.block_table = batch.block_table[0][torch.rand(requests, 192, device="cuda").argsort()]
    batch.seq_lens = batch.seq_lens.repeat(requests)
    batch.query_start = torch.arange(requests + 1, dtype=torch.int32, device="cuda")
    batch.q = batch.q.new_empty(requests, 64, 256).normal_()
    plan = batch.empty_plan()
    assert plan.work.nbytes + plan.scratch.nbytes < 256 << 20
    batch.check(batch.plan(out=plan))


@pytest.mark.gpu
def test_steps_queued_behind_a_stalled_stream():
    batch = Batch("cuda", [(1, 5)], LLAMA)
    batch.flatten(v=batch.position)
    plan, outs = batch.plan(), []
    torch.cuda._sleep(100_000_000)
    for keys in 3, 5:
        batch.seq_lens.fill_(keys)
        outs.append(batch.run(plan=batch.plan(out=plan))[0])
    assert_values(outs[0], 1)
    assert_values(outs[1], 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("logit", [7.0, 9.0, 12.0, 300.0])
def test_a_late_key_that_overflows_the_old_base(device, dtype, logit):
    batch = Batch(device, [(3, 700)], dtype=dtype, scale=1.0)
    batch.q.zero_()[..., 0] = 1
    batch.store(k=logit * (batch.position == 650))
    batch.check()


@pytest.mark.gpu
@pytest.mark.parametrize("hint", hints("cuda"))
def test_keys_without_a_page_never_show_another_requests_values(hint):
    batch = Batch("cuda", [(1, 200)] * 300).flatten(v=1)
    table = batch.block_table[:, :4].clone()
    table[:, 3] = -1
    out = fastbackend.paged_attention(**batch.tensors() | {"block_table": table}, max_query_len=hint)
    assert (out == 0.75).all()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("place", [0, 60000])
@pytest.mark.parametrize(
    ("dtype", "cache", "gaps"),
    [
        (torch.float16, None, [10, 16, 18, 20]),  # past these, fp16 cannot hold the result
        (torch.bfloat16, None, [10, 18, 20, 40, 70]),
        (torch.bfloat16, torch.float8_e4m3fn, [10, 18, 20, 26]),  # weights under 2^-40 of the largest may be lost
    ],
    ids=str,
)
def test_small_weights_survive_a_sink_with_no_value(dtype, cache, gaps, place):
    queries, keys = 2048, 131072
    batch = Batch("cuda", [(queries, keys)], (8, 2), dtype=dtype, cache_dtype=cache)
    batch.q.zero_()[..., 0] = 1
    batch.store(k=batch.position == place, v=batch.position != place)
    others = torch.arange(keys - queries, keys, device="cuda", dtype=torch.float64)[:, None, None]
    for gap in gaps:
        out, _ = batch.run(scale=float(gap))
        assert (out / (others / (others + math.exp(gap))) - 1).abs().max() < 0.02, gap


@pytest.mark.gpu
@pytest.mark.parametrize(
    "later", [{"requests": [(40, 9000)]}, {"requests": [(1, 9000)] * 40}, {"heads": (64, 8)}], ids=str
)
@pytest.mark.parametrize("hint", hints("cuda"))
def test_a_graph_stays_inside_its_tensors_under_a_larger_plan(later, hint):
    small, large = Batch("cuda", [(8, 9000)]), Batch("cuda", **{"requests": [(40, 9000)]} | later)
    plan = small.plan(out=large.empty_plan())
    room = poison(torch.empty(512, 8, 128, dtype=small.q.dtype, device="cuda"))
    graph, _ = capture(lambda: small.run(plan=plan, out=room[:8], max_query_len=hint))
    large.plan(out=plan)
    graph.replay()
    assert_same_bits(room[8:], poison(room[8:].clone()), "memory past out")


def test_soft_cap_moves_no_weight_by_more_than_its_rounding(device):
    """With one key, the log-sum-exp is the capped logit."""
    q = torch.zeros(1, 4096, 1, 64, dtype=torch.float16, device=device)
    q[0, :, 0, 0] = torch.linspace(-300, 300, 4096)
    key = torch.ones_like(q[:, :1])
    _, lse = fastbackend.attention(q, key, key, causal=False, scale=1.0, softcap=50.0, return_lse=True)
    assert (lse - 50 * (q[..., 0].double() / 50).tanh()).abs().max() < 2**-9
