"""The ways to run a GEMM, as the library's cost model ranks them."""

from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from fastbackend.ops.library import entry_point


class GemmConfig(NamedTuple):
    rows: int  # weight rows in a tile
    tokens: int  # rows of x in a tile
    splits: int  # CTAs of a cluster that divide K between them
    multicast: int  # what neighbouring CTAs load once for all: one of MULTICASTS
    stages: int  # depth of the shared-memory ring
    tail: int = 0  # if not 0, the weight rows past the last full wave get a second launch, with tiles of 128 by this


NOTHING, TOKENS, WEIGHTS, TOKENS_BY_FOUR = 0, 1, 2, 4
MULTICASTS = NOTHING, TOKENS, WEIGHTS, TOKENS + WEIGHTS, TOKENS_BY_FOUR, TOKENS_BY_FOUR + WEIGHTS


class Operands(IntEnum):
    SIXTEEN_BITS = 0
    E4M3 = 1
    E4M3_BLOCKS = 2  # whose scales change along K

    def words(self, k: int) -> int:
        """The K of the 16-bit GEMM that moves as many bytes and keeps the tensor cores busy for as long."""
        return k if self == Operands.SIXTEEN_BITS else -(-k // 2)


@cache
def tiles() -> list[tuple[int, int]]:
    """The (rows, tokens) that the library has a kernel for."""
    return [(rows, tokens) for rows, tokens in entry_point("gemm_tile_shapes")()]


def problem(config: GemmConfig) -> str | None:
    """Why no kernel runs this way, or None if one does. A sound config is right for every 16-bit shape."""
    reason: str | None = entry_point("gemm_config_problem")(*config)
    return reason


def suits(config: GemmConfig, k: int, operands: Operands) -> bool:
    """Whether a sound config can run this product. Large tiles cannot rescale or widen their e4m3 sums on the way."""
    if operands == Operands.SIXTEEN_BITS:
        return True
    tile_suits, in_blocks = entry_point("scaled_gemm_tile_suits"), operands == Operands.E4M3_BLOCKS
    return all(tile_suits(*tile, k, in_blocks) for tile in ((config.rows, config.tokens), (128, config.tail)))


def sums_in_order(config: GemmConfig, k: int, operands: Operands) -> bool:
    """All configs that do so give the same bits: they keep K in one CTA, and widen e4m3 sums at the same steps."""
    return config.splits == 1 and suits(config, k, Operands.E4M3_BLOCKS if operands == Operands.E4M3 else operands)


def max_stages(rows: int, tokens: int, splits: int, half_sm: bool = False) -> int:
    """The deepest ring that fits an SM, or that leaves half of one to the kernels before and after."""
    stages: int = entry_point("gemm_max_stages")(rows, tokens, splits, half_sm)
    return stages


def ranked(m: int, n: int, k: int, sm_count: int, operands: Operands) -> Iterator[GemmConfig]:
    """Configs worth trying for x [m, k] and weight [n, k], the likeliest first."""
    fields, width = entry_point("gemm_ranked_configs")(m, n, operands.words(k), sm_count), len(GemmConfig._fields)
    configs = (GemmConfig(*fields[start : start + width]) for start in range(0, len(fields), width))
    return (config for config in configs if suits(config, k, operands))


def candidates(m: int, n: int, k: int, sm_count: int, operands: Operands = Operands.SIXTEEN_BITS) -> list[GemmConfig]:
    return list(dict.fromkeys(ranked(m, n, k, sm_count, operands)))


def deepened(config: GemmConfig, m: int, n: int, k: int, sm_count: int) -> GemmConfig:
    """`config` with a ring that takes the whole SM, if that holds more of the weights and leaves no CTA waiting.

    The result has the same bits.
    """
    return config._replace(stages=entry_point("gemm_deepened_stages")(*config, m, n, k, sm_count))
