"""Attention over pages that several requests share."""

import random

import pytest
import torch

import fastbackend

from .batches import Batch, hints
from .compare import assert_same_bits, assert_values
from .graphs import assert_every_run_gives, capture
from .memory import E4M3

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


def tree(queries=1, **options):
    """A system prompt, two documents and a fork, in random order, beside strangers and a prefill."""
    places = random.Random(0).sample(range(44), 44)
    sharers, prefill = places[:38], places[38]
    requests = [(queries, 9100 + 37 * place) for place in range(44)]
    requests[prefill], requests[places[39]] = (150, 5000), (0, 0)
    prefixes = [(4100, [*sharers, prefill]), (7000, sharers[:20]), (8300, sharers[20:35]), (9000, sharers[:5])]
    return Batch("cuda", requests, prefixes=prefixes, **{"heads": (16, 4), "padding": 3} | options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"queries": 4},
        {"queries": 3, "causal": False},
        {"size": 64, "heads": (28, 4)},
        {"size": 80, "heads": (8, 8)},
        {"size": 256},
        {"dtype": torch.float16, "page": 64},
        {"page": 512},
        pytest.param({"cache_dtype": E4M3, "k_scale": 0.5, "v_scale": 2.0}, marks=pytest.mark.hopper),
        {"softcap": 5.0},
        {"window": 3000},
        {"window": 10200},
    ],
    ids=str,
)
def test_tree_of_prefixes(options):
    batch = tree(**options)
    batch.options["sinks"] = 3 * torch.randn(batch.q.shape[1], device="cuda")
    batch.q *= 3
    batch.check()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("hint", hints("cuda"))
def test_shared_pages_are_read_through_one_request(hint):
    batch = Batch("cuda", [(1, 8500)] * 48, (32, 8), prefixes=[(8192, range(48))])
    plan = batch.plan()
    before = batch.run(plan=plan, max_query_len=hint)
    batch.block_table[1:, :512] = 0  # poison
    assert_same_bits(batch.run(plan=plan, max_query_len=hint)[0], before[0])


def test_one_page_that_differs_is_not_taken_for_shared(device):
    """Request 1 has the first one's pages but for the sixth, as when equal keys are cached under two ids."""
    keys = 272 if device == "cpu" else 16384
    batch = Batch(device, [(1, keys)] * 17, prefixes=[(keys - 16, range(16))]).flatten(1.0)
    other = batch.block_table[1, 5] = batch.block_table[16, 5]
    batch.v_cache[other] = 1 + keys / 16
    means = torch.tensor([1, 2, *[1] * 14, 2])[:, None, None]
    for label, out, _ in batch.results():
        assert_values(out, means, label)


@pytest.mark.gpu
def test_a_graph_follows_sharing_that_comes_and_goes():
    batch = tree()
    plan, table = batch.empty_plan(), batch.block_table.clone()
    graph, results = capture(
        lambda: [batch.run(plan=batch.plan(out=plan), max_query_len=hint) for hint in hints("cuda")]
    )
    for change in range(3):
        batch.block_table.copy_(table)
        if change == 1:  # each request's first pages in an order of its own
            for request, row in enumerate(batch.block_table):
                row[:256] = row[:256].roll(request)
        graph.replay()
        for result in results:
            for expected, got in zip(batch.expected(), result, strict=True):
                expected.check(got)


@pytest.mark.gpu
@pytest.mark.parametrize("hint", hints("cuda"))
def test_bits_do_not_depend_on_timing_or_on_a_busy_gpu(hint):
    batch, other = tree(), tree()
    plans, side = (batch.plan(), other.plan()), torch.cuda.Stream()
    expected = batch.run(plan=plans[0], max_query_len=hint)
    torch.cuda.synchronize()

    def compete():
        """Two launches that each hold part of the chip cannot both wait for all of their CTAs."""
        with torch.cuda.stream(side):
            other.run(plan=plans[1], max_query_len=hint)

    assert_every_run_gives(expected, lambda: batch.run(plan=batch.plan(out=plans[0]), max_query_len=hint), 100, compete)


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [1024, 5000])
def test_many_requests_in_many_groups(requests):
    prefixes = [(512, range(requests)), *((1024, range(first, requests, 31)) for first in range(31))]
    Batch("cuda", [(1, 1050)] * requests, (4, 1), size=64, prefixes=prefixes).check()


def test_table_and_page_size_are_checked():
    batch = Batch("cpu", [(1, 100)] * 2)
    arguments = dict(num_tokens=2, num_heads=8, num_kv_heads=2, head_size=128)

    def plan(**pages):
        return fastbackend.plan_attention(batch.query_start, batch.seq_lens, **arguments, **pages)

    for pages, message in [
        (dict(block_table=batch.block_table), "must be given together"),
        (dict(page_size=16), "must be given together"),
        (dict(block_table=batch.block_table, page_size=24), "page_size must be a power of two from 16, got 24"),
        (dict(block_table=batch.block_table, page_size=-16), "page_size must be from 1"),
        (dict(block_table=batch.block_table[:1], page_size=16), "block_table must have shape"),
        (dict(block_table=batch.block_table.long(), page_size=16), "block_table must be int32"),
    ]:
        with pytest.raises(ValueError, match=message):
            plan(**pages)
    with pytest.raises(ValueError, match="plan was made for page_size=32, but this call has 16"):
        batch.run(plan=plan(block_table=batch.block_table, page_size=32))
