"""The ways to run a GEMM, as the library's cost model ranks them."""

from enum import IntEnum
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


class Kind(IntEnum):
    SIXTEEN_BITS = 0
    E4M3 = 1  # with scales that do not change along K
    E4M3_BLOCKS = 2  # the weight's scales are for blocks of 128 by 128
    E4M3_TOKEN_BLOCKS = 3  # only the scales of x change along K
    LOSSLESS = 4  # this and the rest are `PackedWeight`s
    INT4 = 5
    INT4_ZEROS = 6
    FP4 = 7


# What tables and the command line call the kinds that checkpoints come in. "bf16" stands for fp16 too.
FORMATS = {
    "bf16": Kind.SIXTEEN_BITS,
    "fp8": Kind.E4M3,
    "fp8-block": Kind.E4M3_BLOCKS,
    "packed": Kind.LOSSLESS,
    "int4": Kind.INT4,
    "int4-zeros": Kind.INT4_ZEROS,
    "fp4": Kind.FP4,
}


class Operands(NamedTuple):
    """What a GEMM multiplies, as far as that decides which kernels can run it."""

    kind: Kind
    n: int  # rows of the weight
    k: int
    invariant: bool = False  # only configs that all give the same bits may run


def tiles(operands: Operands) -> list[tuple[int, int]]:
    """The (rows, tokens) that the library has a kernel for."""
    fields = entry_point("gemm_tile_shapes")(operands)
    return list(zip(fields[::2], fields[1::2], strict=True))


def problem(config: GemmConfig, operands: Operands) -> str | None:
    """Why no kernel runs this way, or None if one does. A sound config is right for every M."""
    reason: str | None = entry_point("gemm_config_problem")(config, operands)
    return reason


def holds_output_blocks(config: GemmConfig, operands: Operands) -> bool:
    """Whether a sound config can quantize a gated output in blocks of 128 columns."""
    return bool(entry_point("gemm_holds_output_blocks")(config, operands))


def max_stages(rows: int, tokens: int, operands: Operands, splits: int, half_sm: bool = False) -> int:
    """The deepest ring that fits an SM, or that leaves half of one to the kernels before and after."""
    stages: int = entry_point("gemm_max_stages")(rows, tokens, operands, splits, half_sm)
    return stages


def candidates(m: int, operands: Operands, sm_count: int) -> list[GemmConfig]:
    """Configs worth trying for `m` rows of x, the likeliest first."""
    fields, width = entry_point("gemm_ranked_configs")(m, operands, sm_count), len(GemmConfig._fields)
    return list(dict.fromkeys(GemmConfig(*fields[start : start + width]) for start in range(0, len(fields), width)))


def likeliest(m: int, operands: Operands, sm_count: int) -> GemmConfig:
    """The first of `candidates`, which is quicker to find."""
    return GemmConfig(*entry_point("gemm_likeliest_config")(m, operands, sm_count))


def for_output_blocks(m: int, operands: Operands, sm_count: int) -> GemmConfig | None:
    """The likeliest config that holds output blocks, unless another and then a launch of `quantize` would be sooner."""
    fields = entry_point("gemm_config_for_output_blocks")(m, operands, sm_count)
    return GemmConfig(*fields) if fields else None


def deepened(config: GemmConfig, m: int, operands: Operands, sm_count: int) -> GemmConfig:
    """`config` with a ring that takes the whole SM, if that holds more of the weights and leaves no CTA waiting.

    The result has the same bits.
    """
    return config._replace(stages=entry_point("gemm_deepened_stages")(config, m, operands, sm_count))
