"""Properties of the C++ planner, ticket counter and GEMM tile order, compiled for the host."""

import heapq
import random
from collections import defaultdict, namedtuple
from itertools import accumulate, product

import numpy as np
import pytest
import torch

from fastbackend import AttentionPlan, plan_attention
from fastbackend.ops.gemm_config import MULTICASTS

SMS = 132
Item = namedtuple(
    "Item",
    "request first_token tokens position seq_len begin end first_head heads pieces piece first_partial partials rows",
)


def plan(
    native, q_lens, kv_lens, heads=32, kv_heads=8, size=128, causal=True, window=0, wide=True, ctas=SMS, padding=0,
    blackwell=False, invariant=False,
):  # fmt: skip
    tokens = sum(q_lens) + padding
    room = AttentionPlan.empty(
        max_tokens=tokens, max_requests=len(q_lens), num_heads=heads, head_size=size, device="meta"
    )
    work = np.full(room.work.numel(), -1, np.int32)
    rows = np.empty((len(work) // 24, len(Item._fields)), np.int32)
    starts, lengths = np.array([0, *accumulate(q_lens)], np.int32), np.array(kv_lens, np.int32)
    count = native.served_items(
        starts.ctypes, lengths.ctypes, len(q_lens), tokens, heads, kv_heads, size, causal, window, wide, blackwell,
        invariant, ctas, work.ctypes, len(work), room.scratch.numel(), rows.ctypes,
    )  # fmt: skip
    assert count >= 0, "AttentionPlan.empty made too little room"
    return [Item(*row) for row in rows[:count].tolist()]


@pytest.mark.parametrize("seed", range(260))
def test_every_row_meets_each_of_its_keys_exactly_once(native, seed):
    rng = random.Random(seed)
    requests = rng.choice([0, 1, 1, 2, 3, 9, 40, 200])
    q_lens = [rng.choice([0, 1, 1, 1, 4, 33, rng.randrange(2000 // requests)]) for _ in range(requests)]
    kv_lens = [rng.choice([0, q, q // 2, q + rng.randrange(600), rng.randrange(70000)]) for q in q_lens]
    kv_heads, group = rng.choice([1, 2, 8]), rng.choice([1, 3, 4, 7, 12, 71, 160])
    causal, window, padding = rng.random() < 0.7, rng.choice([0, 0, 1, 100, 4096]), rng.choice([0, 5, 70])
    size, wide, ctas = rng.choice([64, 96, 128, 256]), rng.random() < 0.5, rng.choice([1, 7, 114, SMS])
    if blackwell := seed >= 200:
        size, ctas = min(size, 128), rng.choice([1, 148])
    heads = kv_heads * group, kv_heads, size
    items = plan(native, q_lens, kv_lens, *heads, causal, window, wide, ctas, padding, blackwell)

    q_lens, kv_lens = [*q_lens, padding], [*kv_lens, 0]
    starts = [0, *accumulate(q_lens)]
    tiles = defaultdict(list)
    for item in items:
        tiles[item.first_token, item.first_head].append(item)
    written = np.zeros((starts[-1], kv_heads * group), int)
    partials = []
    for pieces in tiles.values():
        pieces.sort(key=lambda item: item.piece)
        tile = pieces[0]
        written[tile.first_token : tile.first_token + tile.tokens, tile.first_head : tile.first_head + tile.heads] += 1
        assert 0 < tile.tokens * tile.heads <= tile.rows
        assert starts[tile.request] <= tile.first_token <= starts[tile.request + 1] - tile.tokens
        assert tile.seq_len == kv_lens[tile.request]
        assert tile.position == tile.seq_len - (starts[tile.request + 1] - tile.first_token)
        assert [item._replace(begin=0, end=0) for item in pieces] == [
            tile._replace(begin=0, end=0, piece=piece) for piece in range(tile.pieces)
        ]
        reach = window - 1 if window else 10**9
        oldest = max(0, tile.position - reach)
        end = min(tile.seq_len, tile.position + tile.tokens + (0 if causal else reach))
        seen = np.zeros(max(end, 0), int)
        for item in pieces:
            assert 0 <= item.begin < item.end
            seen[item.begin : item.end] += 1
        assert (seen[oldest:] == 1).all()
        # Hidden steps are skipped, except that every piece has one.
        assert sum(item.end - item.begin for item in pieces) <= max(0, end - oldest) + 128 * (tile.pieces + 1)
        if tile.pieces > 1:
            assert tile.first_partial >= 0 and tile.first_partial + tile.pieces <= tile.partials
            partials += range(tile.first_partial, tile.first_partial + tile.pieces)
    assert (written == 1).all()
    assert len(partials) == len(set(partials))


@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "kv_heads", "wide", "least"),
    [
        ([1], [32768], 8, False, 0.5),
        ([1], [131072], 1, False, 0.5),
        ([1] * 17, [4096] * 17, 8, False, 0.75),
        ([1] * 64, [512] * 63 + [65536], 8, False, 0.7),
        ([16384], [16384], 8, True, 0.98),
        ([1024] * 8, [1024] * 8, 8, True, 0.95),
        ([64], [32768], 8, True, 0.9),
        ([1] * 100 + [1900], [2048] * 101, 8, True, 0.9),
    ],
)
def test_uneven_batches_fill_the_chip(native, q_lens, kv_lens, kv_heads, wide, least):
    busy = [0] * SMS
    for item in plan(native, q_lens, kv_lens, 4 * kv_heads, kv_heads, wide=wide):
        heapq.heapreplace(busy, busy[0] + item.end - item.begin)
    assert sum(busy) / SMS / max(busy) >= least


@pytest.mark.parametrize(("q_lens", "kv_lens"), [([1], [131072]), ([1] * 9, [512] * 8 + [65536]), ([64], [32768])])
def test_an_invariant_plan_cuts_no_tile(native, q_lens, kv_lens):
    assert max(item.pieces for item in plan(native, q_lens, kv_lens)) > 1
    assert {item.pieces for item in plan(native, q_lens, kv_lens, invariant=True)} == {1}


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (2, 2), (33, 1)])
def test_a_plan_has_room_for_the_most_requests(heads, kv_heads):
    starts = torch.arange(16385, dtype=torch.int32)
    made = plan_attention(starts, starts[1:], num_tokens=16384, num_heads=heads, num_kv_heads=kv_heads, head_size=64)
    assert made.planned.num_requests == 16384


def test_a_batch_too_large_for_shared_memory_is_planned_whole(native):
    items = plan(native, [1] * 2000, range(2000), wide=False)
    assert sorted((item.request, item.first_head) for item in items) == list(product(range(2000), range(0, 32, 4)))


def test_long_requests_and_long_tiles_go_first(native):
    items = plan(native, [512, 2048, 1024], [512, 2048, 1024])
    assert list(dict.fromkeys(item.request for item in items)) == [1, 2, 0]
    lengths = [item.end - item.begin for item in items if item.request == 1]
    assert lengths == sorted(lengths, reverse=True)


def test_decodes_alternate_with_prefill_tiles(native):
    decoding = [item.tokens == 1 for item in plan(native, [1] * 100 + [2048], [2048] * 101)]
    assert decoding == [True, False] * 512 + [True] * 288


def test_a_long_request_goes_a_few_heads_at_a_time(native):
    heads = [item.first_head // 4 for item in plan(native, [16384], [16384])]
    assert [head // 2 for head in heads] == sorted(head // 2 for head in heads)


@pytest.mark.parametrize("seed", range(100))
def test_gemm_order_covers_each_tile_exactly_once(native, seed):
    rng = random.Random(seed)
    rows, tokens = rng.choice([64, 128, 192]), rng.choice([16, 88, 256])
    m, n = rng.randrange(1, rng.choice([300, 9000])), rng.randrange(1, 9000)
    origins = np.empty(((m // tokens + 2) * (n // rows + 4), 2), np.int32)
    multicast = rng.choice(MULTICASTS)
    count = native.gemm_tiles(m, n, rows, tokens, multicast, rng.choice([256, 512, 2048]), origins.ctypes)

    def starts(length, tile, sharers):
        """The last tile moves back inside, and is repeated to complete its group."""
        unit = tile * sharers
        return [min(start, max(0, length - tile)) for start in range(0, -(-length // unit) * unit, tile)]

    sharers = {0: (1, 1), 1: (2, 1), 2: (1, 2), 3: (2, 2), 4: (4, 1), 6: (4, 2)}[multicast]
    expected = product(*map(starts, (n, m), (rows, tokens), sharers))
    assert sorted(map(tuple, origins[:count].tolist())) == sorted(expected)
