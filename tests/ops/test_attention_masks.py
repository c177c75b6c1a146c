"""Attention under chunks, ranges and trees."""

import random

import pytest
import torch
from visibility import random_ranges, random_tree

import fastbackend
from fastbackend import Mask

from .batches import Batch, hints
from .compare import assert_same_bits, assert_values, name_of
from .graphs import capture
from .memory import E4M3, poison

pytestmark = [pytest.mark.usefixtures("poisoned_outputs"), pytest.mark.hopper]

MIXED = [(1, 700), (300, 1000), (0, 50), (64, 64), (7, 131), (33, 2100), (5, 3)]
KERNELS = [
    {"size": 128, "heads": (10, 2)},
    {"size": 64, "heads": (3, 3), "dtype": torch.float16},
    {"size": 256, "heads": (4, 2), "softcap": 5.0},
    {"size": 128, "cache_dtype": E4M3, "k_scale": 0.7, "v_scale": 2.5},
    {"size": 256, "cache_dtype": E4M3, "heads": (2, 1)},
]


def masked(device, requests, kind, seed=0, chunk=None, padding=0, **options):
    rng = random.Random(seed)
    ranges = tree = None
    if kind == "ranges":
        ranges = torch.tensor([random_ranges(rng, *request, 3) for request in requests], device=device).int()
    if kind == "tree":
        rows = [row for queries, _ in requests for row in random_tree(rng, queries)]
        tree = torch.tensor(rows + [0] * padding, device=device)
    mask = Mask(chunk or (200 if kind == "chunk" else None), ranges, tree)
    return Batch(device, requests, padding=padding, mask=mask, **options)


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
@pytest.mark.parametrize("kind", ["chunk", "ranges", "tree"])
def test_each_mask_in_each_kernel(device, kind, kernel):
    masked(device, MIXED, kind, padding=3, **kernel).check()


@pytest.mark.parametrize(
    "limits", [{"window": 3}, {"window": 150}, {"chunk": 6}, {"window": 90, "chunk": 128}], ids=name_of
)
@pytest.mark.parametrize("kind", ["chunk", "ranges", "tree"])
def test_masks_with_windows_chunks_and_sinks(device, kind, limits):
    masked(device, MIXED, kind, heads=(4, 1), size=64, sinks=torch.randn(4, device=device), **limits).check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "requests", "options"),
    [
        ("chunk", [(1, 20000), (1, 16384), (1, 16385), (3000, 9500)], {"chunk": 8192, "heads": (10, 2)}),
        ("ranges", [(1, 3000)] * 20 + [(2000, 2500)], {"window": 1024, "size": 256}),
        ("tree", [(64, 60000)], {}),
        ("tree", [(16, 1500), (8, 700)] * 70, {}),
        ("tree", [(8, 8400 + 9 * i) for i in range(40)], {"prefixes": [(8192, range(40))]}),
        ("chunk", [(1, 6400 + 9 * i) for i in range(40)], {"prefixes": [(6144, range(40))], "chunk": 6600}),
    ],
)
@pytest.mark.parametrize("invariant", [False, True])
def test_cut_and_shared_keys(kind, requests, options, invariant):
    fastbackend.set_batch_invariant(invariant)
    try:
        masked("cuda", requests, kind, **options).check()
    finally:
        fastbackend.set_batch_invariant(False)


def siblings(device, requests, cached, **options):
    """Each request has a root and its two children. A value is its slot, and all scores are equal."""
    tree = torch.tensor([0b001, 0b011, 0b101] * requests, device=device)
    batch = Batch(device, [(3, cached + 3)] * requests, mask=Mask(tree=tree), **options)
    return batch.flatten(v=batch.position)


def column(values):
    return torch.tensor(values)[:, None, None]


def test_a_window_counts_depth_and_not_slots(device):
    for label, out, _ in siblings(device, 1, 8, window=4).results():
        assert_values(out, column([6.5, 7.5, 7.75]), label)


def test_a_plan_forgets_its_last_tree(device):
    batch = siblings(device, 2, 2)
    plan = batch.plan()
    for mask, last in (batch.mask, 1.75), (None, 2), (batch.mask, 1.75), (Mask(tree=batch.mask.tree | -1), 2):
        batch.mask = mask
        assert batch.plan(plan).masked == (mask is not None)
        for hint in hints(device):
            assert_values(batch.run(plan=plan, max_query_len=hint)[0], column([1, 1.5, last] * 2))


def test_a_range_reaches_ahead_but_not_behind_the_window(device):
    ranges = torch.tensor([[[1, 5]]], dtype=torch.int32, device=device)
    batch = Batch(device, [(6, 6)], window=2, mask=Mask(ranges=ranges))
    for label, out, _ in batch.flatten(v=batch.position).results():
        assert_values(out, column([0, 2, 2.5, 3, 3.5, 4.5]), label)


def test_the_mask_is_read_when_planning(device):
    batch = masked(device, MIXED[3:5], "tree")
    plan, before = batch.plan(), batch.run()[0]
    batch.mask.tree.zero_()
    assert_same_bits(batch.run(plan=plan)[0], before)


def test_a_mask_that_changes_nothing_gives_the_plain_result(device):
    batch = Batch(device, [(40, 100), (1, 90)])
    assert_same_bits(batch.run(mask=Mask(chunk=1 << 40))[0], batch.run(mask=Mask())[0])


@pytest.mark.gpu
def test_a_graph_follows_new_trees_and_does_nothing_on_a_plain_plan():
    batch = masked("cuda", [(16, 900), (16, 5000)], "tree")
    plan = batch.plan()
    graph, (out, _) = capture(lambda: batch.run(plan=plan))
    batch.mask = masked("cuda", [(16, 900), (16, 5000)], "tree", seed=1).mask
    batch.plan(plan)
    graph.replay()
    batch.expected()[0].check(out)
    batch.mask = None
    batch.plan(plan)
    poison(out)
    graph.replay()
    assert out.isnan().all()


RANGES, TREE = torch.zeros(1, 2, 2, dtype=torch.int32), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mask.chunk", {"mask": Mask(chunk=0)}),
        ("causal", {"mask": Mask(chunk=4), "causal": False}),
        ("mask.tree", {"mask": Mask(ranges=RANGES, tree=TREE)}),
        *(
            ("mask.ranges", {"mask": Mask(ranges=bad)})
            for bad in (RANGES.long(), RANGES[0], RANGES[:0], RANGES[..., :1], RANGES.mT)
        ),
        *(("mask.tree", {"mask": Mask(tree=bad)}) for bad in (TREE.int(), TREE[:3], TREE[None], TREE.repeat(2)[::2])),
    ],
)
def test_a_bad_mask_is_refused(name, options):
    with pytest.raises(ValueError, match=name):
        Batch("cpu", [(4, 9)]).run(**options)


def test_a_mask_beside_a_plan_is_refused():
    batch = Batch("cpu", [(4, 9)])
    with pytest.raises(ValueError, match="mask must be None if a plan is given"):
        batch.run(plan=batch.plan(), mask=Mask(chunk=4))
