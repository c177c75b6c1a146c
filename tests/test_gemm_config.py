"""The cost model's choices."""

import random

import pytest

from fastbackend.ops.gemm_config import (
    NOTHING,
    GemmConfig,
    Kind,
    Operands,
    candidates,
    deepened,
    for_output_blocks,
    likeliest,
    max_stages,
    problem,
)


def best(m, n, k, kind=Kind.SIXTEEN_BITS):
    return likeliest(m, Operands(kind, n, k), 132)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("kind", Kind)
def test_any_shape_gets_configs_that_the_library_runs(kind, invariant):
    rng = random.Random(0)
    for _ in range(30):
        m, n, k = (round(2 ** rng.uniform(0, 17)) for _ in range(3))
        operands = Operands(kind, n * rng.choice([1, 64]), 16 * k, invariant)
        sm_count = rng.choice([16, 114, 132])
        configs = candidates(m, operands, sm_count)
        assert likeliest(m, operands, sm_count) == configs[0]
        assert {problem(config, operands) for config in configs} == {None}
        assert not invariant or {config.splits for config in configs} == {1}


@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 14336), (1280, 8192), (28672, 4096)])
@pytest.mark.parametrize("m", [1, 32])
def test_decode_keeps_enough_sms_loading(m, n, k):
    config = best(m, n, k)
    assert -(-n // config.rows) * -(-m // config.tokens) * config.splits >= 64


@pytest.mark.parametrize("k", [8192, 28672])
@pytest.mark.parametrize("kind", [Kind.SIXTEEN_BITS, Kind.E4M3, Kind.E4M3_BLOCKS])
def test_large_products_get_large_tiles(kind, k):
    config = best(8192, 8192, k, kind)
    assert config.rows * config.tokens >= 128 * (192 if kind == Kind.E4M3_BLOCKS else 224)
    assert config.splits == 1


def test_a_ragged_last_wave_gets_smaller_tiles():
    assert best(512, 28672, 4096).tail


def test_sixteen_splits_are_only_for_a_chip_that_has_room_for_them():
    operands = Operands(Kind.SIXTEEN_BITS, 64, 65536)
    assert candidates(8, operands, 132)[0].splits == 16
    assert max(config.splits for config in candidates(8, operands, 114)) == 8


def test_prefill_quantizes_its_own_output():
    assert for_output_blocks(8192, Operands(Kind.E4M3_BLOCKS, 24576, 4096), 132).rows == 256
    assert for_output_blocks(8192, Operands(Kind.E4M3_BLOCKS, 24576 + 128, 4096), 132) is None
    assert for_output_blocks(8192, Operands(Kind.E4M3, 24576, 4096), 132) is None


def test_a_ring_is_deepened_only_if_it_helps_and_all_ctas_still_fit():
    square = Operands(Kind.SIXTEEN_BITS, 4096, 4096)
    half = GemmConfig(64, 8, 2, NOTHING, max_stages(64, 8, square, 2, half_sm=True))
    assert deepened(half, 8, square, 132) == half._replace(stages=16)
    assert deepened(half, 8, square._replace(k=1024), 132) == half
    assert deepened(half, 8, square._replace(n=6144), 132) == half


@pytest.mark.parametrize(
    ("m", "n", "k", "half_sm"),
    [(56, 8192, 3072, False), (56, 12288, 2048, False), (80, 8192, 2048, False), (32, 8192, 3072, True)],
)
def test_only_narrow_tiles_walk_a_large_weight_on_half_of_an_sm(m, n, k, half_sm):
    config = best(m, n, k)
    most = max_stages(config.rows, config.tokens, Operands(Kind.SIXTEEN_BITS, n, k), 1, half_sm=True)
    assert (config.splits == 1 and config.stages <= most) == half_sm


def test_rows_that_straddle_lines_are_loaded_once_for_several_ctas():
    assert best(391, 1152, 4304).multicast != NOTHING
