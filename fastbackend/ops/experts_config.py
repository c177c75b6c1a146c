"""The ways to run a layer of experts, and the choice among them. The host knows only an expert's average load."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from fastbackend.ops.gemm_config import FORMATS, Kind, Operands
from fastbackend.ops.library import entry_point

# Tokens are always rounded in blocks. One scale for a whole expert runs as "fp8-block".
EXPERTS_FORMATS = FORMATS | {"fp8": Kind.E4M3_TOKEN_BLOCKS}

# From here the epilogue is short beside a tile, and 256 rows by 128 tokens beat 128 by 256.
_LONG_K = 4096
_MOST_CTAS = 4096
# A tile of this width holds one pair. It needs no sort, but an expert is read once for each of its tokens.
UNSORTED = 8
# Within these, reading some experts again takes less time than the sort and the wider tile.
_MOST_UNSORTED_PAIRS, _MOST_BYTES_READ_AGAIN = 64, 5e6
_WEIGHT_BYTES = {Kind.SIXTEEN_BITS: 2, Kind.LOSSLESS: 1.5, Kind.E4M3_BLOCKS: 1, Kind.E4M3_TOKEN_BLOCKS: 1}
_FOUR_BITS = 0.5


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


def widths(up: Operands, down: Operands) -> list[int]:
    """The numbers of tokens in a tile that both products have a kernel for."""
    return sorted({tile.tokens for tile in tiles(up)} & {tile.tokens for tile in tiles(down)})


def launches(operands: Operands, tokens: int, sm_count: int) -> Iterator[tuple[int, int, bool]]:
    """The rows, CTAs and `half_sm` that are worth measuring for one product."""
    for tile in sorted(tile for tile in tiles(operands) if tile.tokens == tokens):
        yield tile.rows, sm_count, False
        if tile.fits_twice:
            yield from ((tile.rows, sm_count, True), (tile.rows, 2 * sm_count, True))


def problem(config: ExpertsConfig, up: Operands, down: Operands) -> str | None:
    """Why no kernel runs this way, or None if one does. A sound config is right for any routing."""
    for operands, (rows, ctas, half_sm) in (up, config[1:4]), (down, config[4:]):
        tile = next((tile for tile in tiles(operands) if tile[:2] == (rows, config.tokens)), None)
        if tile is None:
            return f"these weights have no kernel for tiles of {rows} by {config.tokens}"
        if half_sm not in (False, tile.fits_twice):
            return f"half_sm must be 0, or 1 for a kernel that fits twice on an SM, got {half_sm}"
        if not 1 <= ctas <= _MOST_CTAS:
            return f"a launch must have 1 to {_MOST_CTAS} CTAs, got {ctas}"
    return None


def _launch(operands: Operands, tokens: int, load: float, token_tiles: float, sm_count: int) -> tuple[int, int, bool]:
    shortest, *taller = sorted(tile for tile in tiles(operands) if tile.tokens == tokens)
    e4m3 = operands.kind in (Kind.E4M3_BLOCKS, Kind.E4M3_TOKEN_BLOCKS)
    # A taller tile reads its tokens less often, and in e4m3 its warpgroups hide each other's scaling.
    pays = (load > tokens or e4m3) and token_tiles * operands.n >= 256 * sm_count
    tile = taller[-1] if taller and pays else shortest
    if not tile.fits_twice or (operands.kind == Kind.SIXTEEN_BITS and tile.rows > 64):
        return tile.rows, sm_count, False
    # Two CTAs on an SM even out the last wave. With e4m3 it can be worth more to let the second product start early.
    once = e4m3 and tile.rows > 64 and (tokens <= 16 or operands.k >= _LONG_K)
    return tile.rows, sm_count * (2 - once), True


def _width(load: float, up: Operands, down: Operands) -> int:
    if up.kind == down.kind == Kind.SIXTEEN_BITS and load > 256 and min(up.k, down.k) >= _LONG_K:
        return 128
    # Nearly every expert should fit in one tile. Spare tokens cost more where weights are decoded.
    room, known = load + (3 if up.kind >= Kind.LOSSLESS else 5) * load**0.5, widths(up, down)
    return next((width for width in known if width >= room and width != UNSORTED), known[-1])


def _reached(pairs: int, experts: int) -> float:
    return experts * (1 - (1 - 1 / experts) ** pairs)


def skips_sort(tokens: int, k: int, experts: int, all_experts: int, up: Operands, down: Operands) -> bool:
    """Whether each pair should be a tile of its own. Other ranks' pairs would leave gaps among those tiles."""
    pairs = tokens * k
    expert_bytes = sum(_WEIGHT_BYTES.get(kind, _FOUR_BITS) * rows * columns for kind, rows, columns, _ in (up, down))
    cheap = (pairs - _reached(pairs, experts)) * expert_bytes <= _MOST_BYTES_READ_AGAIN
    return tokens == 1 or (experts == all_experts and pairs <= _MOST_UNSORTED_PAIRS and cheap)


def choose(
    pairs: int,
    experts: int,
    up: Operands,
    down: Operands,
    sm_count: int,
    tokens: int | None = None,
    unsorted: bool = False,
) -> ExpertsConfig:
    """For `pairs` of a token and an expert, which on average `experts` divide among them. `tokens` fixes the width.

    `unsorted` is what `skips_sort` says.
    """
    load = pairs / experts
    tokens = tokens or (UNSORTED if unsorted else _width(load, up, down))
    token_tiles = max(_reached(pairs, experts), pairs / tokens)
    both = (_launch(operands, tokens, load, token_tiles, sm_count) for operands in (up, down))
    return ExpertsConfig(tokens, *next(both), *next(both))
