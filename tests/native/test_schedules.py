"""Properties of the C++ GEMM tile order, compiled for the host."""

import random
from itertools import product

import numpy as np
import pytest

from fastbackend.ops.gemm_config import MULTICASTS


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
