"""Properties of the C++ planner and ticket counter, compiled for the host."""

import heapq
import random
from collections import defaultdict, namedtuple
from itertools import accumulate, product

import numpy as np
import pytest
import torch

from fastbackend import AttentionPlan, plan_attention

SMS = 132
SEGMENT = 2048
WHOLE, BY_LAST, AT_END, SHARED, FOLDED = range(5)
Item = namedtuple(
    "Item",
    "request first_token tokens position seq_len begin end first_head heads pieces piece first_slot slots rows "
    "counter kind step",
)


class Plan(list):
    """The items. `members` are pairs of a token and its first slot, and `merged` also has each one's pieces."""


def plan(
    native, q_lens, kv_lens, heads=32, kv_heads=8, size=128, causal=True, window=0, wide=True, ctas=SMS, padding=0,
    blackwell=False, invariant=False, table=None, page=16, seed=0,
):  # fmt: skip
    starts, lengths = np.array([0, *accumulate(q_lens)], np.int32), np.array(kv_lens, np.int32)
    tokens = int(starts.max()) + padding
    room = AttentionPlan.empty(
        max_tokens=tokens, max_requests=len(q_lens), num_heads=heads, head_size=size, device="meta"
    )
    work, places = np.full(room.work.numel(), -1, np.int32), np.empty(3, np.int32)
    rows = np.empty((len(work) // 24, len(Item._fields)), np.int32)
    pages = (None, 0) if table is None else (table.ctypes, table.shape[1])
    count = native.served_items(
        starts.ctypes, lengths.ctypes, len(q_lens), tokens, heads, kv_heads, size, causal, window, wide, blackwell,
        invariant, ctas, work.ctypes, len(work), room.scratch.numel(), *pages, page, seed, rows.ctypes, places.ctypes,
    )  # fmt: skip
    assert count >= 0, "AttentionPlan.empty made too little room"
    items = Plan(Item(*row) for row in rows[:count].tolist())
    words, first_merged, merged = work[places[0] :], *places[1:]
    items.members, items.merged = words.reshape(-1, 2), words.reshape(-1, 4)[first_merged:][:merged, :3].tolist()
    return items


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
    heads, invariant = (kv_heads * group, kv_heads, size), seed % 5 == 0 and not blackwell
    items = plan(native, q_lens, kv_lens, *heads, causal, window, wide, ctas, padding, blackwell, invariant)

    q_lens, kv_lens = [*q_lens, padding], [*kv_lens, 0]
    starts = [0, *accumulate(q_lens)]
    tiles = defaultdict(list)
    for item in items:
        tiles[item.first_token, item.first_head].append(item)
    written = np.zeros((starts[-1], kv_heads * group), int)
    slots, counters, merged = defaultdict(list), [], set()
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
        assert (tile.pieces > 1) == (tile.kind in (BY_LAST, AT_END))
        if tile.pieces > 1:
            assert 0 <= tile.first_slot <= tile.slots - tile.tokens * tile.pieces
            slots[tile.first_head] += range(tile.first_slot, tile.first_slot + tile.tokens * tile.pieces)
        if tile.kind == BY_LAST:
            counters.append(tile.counter)
        if tile.kind == AT_END:
            assert not blackwell
            merged |= {
                (tile.first_token + i, tile.first_slot + i * tile.pieces, tile.pieces) for i in range(tile.tokens)
            }
        if invariant:
            assert tile.kind != WHOLE
            assert tile.kind == FOLDED or all(item.begin // SEGMENT == (item.end - 1) // SEGMENT for item in pieces)
            visible = [item.begin // SEGMENT for item in pieces if item.begin < end and end > oldest]
            assert visible == sorted(set(visible))
    assert (written == 1).all()
    assert all(len(used) == len(set(used)) for used in slots.values())
    assert sorted(counters) == list(range(len(counters))) and len(counters) <= 1024
    assert sorted(map(tuple, items.merged)) == sorted(merged)


def tree_table(rng, kv_lens, page, branching):
    """Each request follows random branches for as long as it likes, and then has pages of its own."""
    table = np.arange(len(kv_lens) * (max(kv_lens) // page + 1), dtype=np.int32).reshape(len(kv_lens), -1)
    ends = sorted(rng.randrange(table.shape[1]) for _ in branching)
    for row in table:
        node = 0
        for begin, end, ways in zip([0, *ends], ends, branching[: rng.choice([0, 1, 9, 9, 9])], strict=False):
            node = 4 * node + 1 + rng.randrange(ways)
            row[begin:end] = (1 << 24) + node * table.shape[1] + np.arange(begin, end)
        if rng.random() < 0.1:  # the same keys, cached under another id
            row[rng.randrange(len(row))] += 1 << 30
    return table


def pieces_by_row(items):
    """For each token and first head, its pieces' slots, keys and the request whose pages they read."""
    rows = defaultdict(list)
    for item in items:
        own = [(item.first_token + i, item.first_slot + i * item.pieces) for i in range(item.tokens)]
        for token, slot in items.members[item.first_token :][: item.tokens].tolist() if item.kind == SHARED else own:
            rows[token, item.first_head].append((slot + item.piece, item.begin, item.end, item.request, item.kind))
    return {row: sorted(pieces) for row, pieces in rows.items()}


@pytest.mark.parametrize("seed", range(60))
def test_shared_items_read_only_pages_that_their_rows_have(native, seed):
    rng = random.Random(seed)
    requests, page, window = rng.choice([2, 9, 40, 150]), rng.choice([16, 64, 1024]), rng.choice([0, 0, 0, 15000])
    q_lens = [rng.choice([0, 1, 1, 1, 1, 4, 40]) for _ in range(requests)]
    kv_lens = [rng.choice([q, rng.randrange(q, 20000), 20000, 20000]) for q in q_lens]
    table = tree_table(rng, kv_lens, page, [rng.randrange(1, 4) for _ in range(rng.randrange(1, 7))])
    group = rng.choice([1, 4, 7])
    options = dict(heads=4 * group, kv_heads=4, window=window, wide=rng.random() < 0.5, ctas=16, table=table, page=page)
    items = plan(native, q_lens, kv_lens, **options)
    rows, merged = pieces_by_row(items), {token: (slot, pieces) for token, slot, pieces in items.merged}

    owners = [(request, kv_lens[request] - q + i) for request, q in enumerate(q_lens) for i in range(q)]
    assert sorted(rows) == list(product(range(len(owners)), range(0, 4 * group, group)))
    for (token, _), pieces in rows.items():
        request, position = owners[token]
        slots, begins, ends, _, kinds = zip(*pieces, strict=True)
        assert begins[0] <= max(0, position - window + 1 if window else 0) and ends[-1] > position
        assert all(begin == end or begin > position for begin, end in zip(begins[1:], ends, strict=False))
        for _, begin, end, source, kind in pieces:
            pages = slice(begin // page, -(-end // page))
            assert (table[source, pages] == table[request, pages]).all()
            assert kind != SHARED or (end <= position and (not window or position < window))
        if AT_END in kinds or SHARED in kinds:
            assert slots == tuple(range(merged[token][0], sum(merged[token]))) and slots[-1] < items[0].slots
    used = [slot for first, count in merged.values() for slot in range(first, first + count)]
    assert len(used) == len(set(used))

    def cuts(rows):
        return {row: [piece[1:3] for piece in pieces] for row, pieces in rows.items()}

    # The bits follow from where each row is cut, so that must not depend on the order of the planner's threads.
    assert cuts(pieces_by_row(plan(native, q_lens, kv_lens, **options, seed=1))) == cuts(rows)


def test_two_levels_are_each_read_once_among_other_requests(native):
    """A system prompt, one of four documents, and 300 keys of each one's own. A prefill and strangers come between."""
    rng, keys = random.Random(0), 2048 + 4096 + 300
    documents = [*range(4)] * 8 + [None] * 6
    rng.shuffle(documents)
    table = np.arange(39 * 403, dtype=np.int32).reshape(39, 403) + 10000
    for row, document in zip(table, documents, strict=False):
        if document is not None:
            row[:128], row[128:384] = np.arange(128), 1000 * (document + 1) + np.arange(256)
    table[-1, :128] = np.arange(128)
    items = plan(native, [1] * 38 + [32], [keys] * 39, table=table)
    read = sum(item.end - item.begin for item in items if item.first_head == 0)
    assert read == 2048 + 4 * 4096 + 32 * 384 + 7 * (6144 + 384)


@pytest.mark.parametrize("common", [0, 128, 256])
def test_sharing_that_saves_too_little_changes_nothing(native, common):
    table = np.arange(8 * 256, dtype=np.int32).reshape(8, 256)
    table[1, : common // 16] = table[0, : common // 16]
    given, plain = (plan(native, [1] * 8, [4096] * 8, wide=False, table=pages) for pages in (table, None))
    assert sorted(item._replace(first_slot=0, counter=0) for item in given) == sorted(
        item._replace(first_slot=0, counter=0) for item in plain
    )


def test_a_query_start_that_runs_backwards_gets_no_items(native):
    assert plan(native, [500, -500] * 50, [600] * 100) == []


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
def test_an_invariant_plan_cuts_a_long_request_into_its_segments(native, q_lens, kv_lens):
    items = [item for item in plan(native, q_lens, kv_lens, invariant=True) if item.seq_len == max(kv_lens)]
    assert {(item.begin % SEGMENT, item.end - item.begin) for item in items} == {(0, SEGMENT)}


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (2, 2), (33, 1)])
def test_a_plan_has_room_for_the_most_requests(heads, kv_heads):
    starts = torch.arange(16385, dtype=torch.int32)
    made = plan_attention(starts, starts[1:], num_tokens=16384, num_heads=heads, num_kv_heads=kv_heads, head_size=64)
    assert made.planned.num_requests == 16384


def test_a_large_batch_is_planned_whole(native):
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
