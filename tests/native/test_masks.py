"""The planner's items and sights give each query exactly the keys that the mask's definition does."""

import random
from itertools import accumulate

import numpy as np
import pytest
from visibility import random_ranges, random_tree, visible_keys

from fastbackend import AttentionPlan


def follow(
    native, requests, window=None, chunk=None, ranges=None, trees=None, heads=4, size=128, wide=True, invariant=False,
    ctas=132, shared_keys=0, padding=0,
):  # fmt: skip
    """Checks the plan, and returns its steps, the masked ones among them, and its shared items."""
    starts = np.array([0, *accumulate(queries for queries, _ in requests)], np.int32)
    lengths = np.array([keys for _, keys in requests], np.int32)
    tokens, most = int(starts[-1]) + padding, int(lengths.max())
    room = AttentionPlan.empty(
        max_tokens=tokens, max_requests=len(requests), num_heads=heads, head_size=size, device="meta"
    )
    work = np.full(room.work.numel(), -1, np.int32)
    table = np.arange(len(requests) * (most // 16 + 2), dtype=np.int32).reshape(len(requests), -1)
    table[:, : shared_keys // 16] = table[0, : shared_keys // 16]
    ends = np.array(ranges or [[]], np.int32)
    bits = np.array([row for tree in trees or [] for row in tree] + [0] * padding, np.int64)
    seen, totals = np.zeros((tokens, most), np.uint8), np.zeros(3, np.int32)
    unloaded = native.seen_keys(
        starts.ctypes, lengths.ctypes, len(requests), tokens, heads, size, window or 0, chunk or 0, ends.ctypes,
        ends.shape[1], bits.ctypes if trees else None, wide, invariant, ctas, work.ctypes, len(work),
        room.scratch.numel(), table.ctypes, table.shape[1], seen.ctypes, most, totals.ctypes,
    )  # fmt: skip
    assert unloaded == 0
    expected = np.zeros_like(seen)
    for index, (queries, keys) in enumerate(requests):
        own = ranges[index] if ranges else (), trees[index] if trees else ()
        expected[starts[index] : starts[index + 1], :keys] = visible_keys(queries, keys, window, chunk, *own)
    assert np.argwhere(seen != expected)[:5].tolist() == []
    return totals.tolist()


@pytest.mark.parametrize("seed", range(150))
def test_every_query_meets_its_keys_once_and_no_others(native, seed):
    rng = random.Random(seed)
    counts = [rng.choice([0, 1, 1, 5, 33, 64, 65, rng.randrange(500)]) for _ in range(rng.choice([1, 2, 9]))]
    requests = [(q, rng.choice([q, q // 2, q + rng.randrange(70), q + rng.randrange(6000)])) for q in counts]
    masks = {
        "ranges": [random_ranges(rng, *request, 3) for request in requests] if seed % 3 == 1 else None,
        "trees": [random_tree(rng, queries) for queries in counts] if seed % 3 == 2 else None,
        "window": rng.choice([None, None, 1, 3, 100, 1024]),
        "chunk": rng.choice([None, None, 1, 5, 128, 300, 2048][0 if seed % 3 else 2 :]),
    }
    follow(
        native, requests, **masks, heads=rng.choice([1, 4, 5, 71]), size=rng.choice([64, 128, 256]),
        wide=rng.random() < 0.5, invariant=rng.random() < 0.2, ctas=rng.choice([1, 132]), padding=rng.choice([0, 70]),
    )  # fmt: skip


@pytest.mark.parametrize(("chunk", "shares"), [(None, True), (16384, True), (4096, False)])
def test_trees_share_the_prefixes_that_they_see_whole(native, chunk, shares):
    rng = random.Random(0)
    trees = [random_tree(rng, 8) for _ in range(24)]
    requests = [(8, 8300 + 7 * i) for i in range(24)]
    _, _, shared = follow(native, requests, chunk=chunk, trees=trees, wide=False, ctas=16, shared_keys=8192)
    assert (shared > 0) == shares


def test_only_the_steps_at_the_edges_are_masked_and_earlier_chunks_are_skipped(native):
    steps, masked, _ = follow(native, [(2048, 6144)], chunk=1024, ctas=1)
    tiles = 2048 // 32
    assert (steps, masked) == (tiles * (1 + 8) // 2, tiles)
    assert follow(native, [(16, 4096)], trees=[random_tree(random.Random(0), 16)], ctas=1)[:2] == [32, 1]


def test_a_plan_has_room_for_a_sight_of_every_token(native):
    follow(native, [(100_000, 64)], chunk=16, heads=33, size=64, wide=False)
