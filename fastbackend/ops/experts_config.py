"""The ways to run a layer of experts, and the choice among them. The host knows only an expert's average load."""

from functools import cache
from typing import NamedTuple

from fastbackend.ops.gemm_config import Kind, Operands
from fastbackend.ops.library import entry_point

# From here the epilogue is short beside a tile, and 256 rows by 128 tokens beat 128 by 256.
_LONG_K = 4096


class Tile(NamedTuple):
    rows: int
    tokens: int
    fits_twice: bool  # on an SM


class ExpertsConfig(NamedTuple):
    """For the product with w13, which is up, and that with w2. None changes a bit of the result."""

    tokens: int  # in a tile of either
    up_rows: int
    up_ctas: int
    up_half_sm: bool
    down_rows: int
    down_ctas: int
    down_half_sm: bool


@cache
def tiles(operands: Operands) -> tuple[Tile, ...]:
    fields = list(entry_point("experts_tile_shapes")(*operands[:3]))
    return tuple(Tile(fields[i], fields[i + 1], bool(fields[i + 2])) for i in range(0, len(fields), 3))


def _launch(operands: Operands, tokens: int, load: float, token_tiles: float, sm_count: int) -> tuple[int, int, bool]:
    shortest, *taller = sorted(tile for tile in tiles(operands) if tile.tokens == tokens)
    # A taller tile reads its tokens less often, and in e4m3 it is the faster format.
    pays = (load > tokens or operands.kind == Kind.E4M3_BLOCKS) and token_tiles * operands.n >= 256 * sm_count
    tile = taller[-1] if taller and pays else shortest
    # Two CTAs on an SM even out the last wave. With e4m3 it is worth more to let the second product start early.
    twice = tile.fits_twice and operands.kind not in (Kind.E4M3_BLOCKS, Kind.E4M3_TOKEN_BLOCKS)
    return tile.rows, sm_count * (1 + twice), tile.fits_twice


def choose(pairs: int, experts: int, up: Operands, down: Operands, sm_count: int) -> ExpertsConfig:
    """For `pairs` of a token and an expert, which on average `experts` divide among them."""
    load = pairs / experts
    widths = sorted({tile.tokens for tile in tiles(up)} & {tile.tokens for tile in tiles(down)})
    # Nearly every expert should fit in one tile. Spare tokens cost more where weights are decoded.
    room = load + (3 if up.kind >= Kind.LOSSLESS else 5) * load**0.5
    tokens = next((width for width in widths if width >= room), widths[-1])
    if up.kind == down.kind == Kind.SIXTEEN_BITS and load > 256 and min(up.k, down.k) >= _LONG_K:
        tokens = 128
    token_tiles = max(experts * (1 - (1 - 1 / experts) ** pairs), pairs / tokens)
    launches = (_launch(operands, tokens, load, token_tiles, sm_count) for operands in (up, down))
    return ExpertsConfig(tokens, *next(launches), *next(launches))
