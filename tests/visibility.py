"""Which keys a causal query sees, straight from the definitions, and random masks to try."""

import numpy as np


def visible_keys(queries, keys, window=None, chunk=None, ranges=(), tree=()):
    """[queries, keys], for one request."""
    seen = np.zeros((queries, keys), bool)
    root = keys - queries
    for query in range(max(0, -root), queries):
        slot = root + query
        path = np.arange(slot + 1)  # the slot of each position up to the query's own
        if query < min(len(tree), 64) and root >= 0:
            path = np.array([*range(root), *(root + j for j in range(query) if tree[query] >> j & 1), slot])
        position = len(path) - 1
        seen[query, path[max(position - window + 1 if window else 0, position // chunk * chunk if chunk else 0) :]] = 1
        for begin, end in ranges:
            seen[query, slot:end] |= begin <= slot < end
    return seen


def random_tree(rng, tokens):
    """Rows of a tree mask as signed integers. Bits that must not matter are random."""
    if tokens > 64 or rng.random() < 0.15:
        return [-1] * tokens
    rows = []
    for token in range(tokens):
        rows.append(1 << token | (rows[rng.randrange(max(0, token - 4), token)] if token else 0))
    noisy = [row ^ rng.getrandbits(64 - token) << token for token, row in enumerate(rows)]
    return [row - (row >> 63 << 64) for row in noisy]


def random_ranges(rng, queries, keys, count):
    """Some are empty, some overlap, and some end past the last key."""
    begins = [rng.randrange(keys - queries - 300, keys + 1) for _ in range(count)]
    return [(0, 0) if begin < 0 else (begin, begin + rng.choice([0, 1, 50, 256, 700])) for begin in begins]
