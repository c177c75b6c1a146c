"""What the 4-bit formats share: a lane's codes in two words, and the rows' scales in the header."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastbackend.ops.packed.layout import GRANULE_COLUMNS, UNIT_ROWS, Layout, by_granule, by_row, from_lanes, to_lanes

# For each of the four registers that a word becomes, where the bits of its lower weight lie in the word, lowest first.
# Those of its upper weight lie 16 further on, around the end.
Places = tuple[tuple[int, int, int, int], ...]


def check_at_most(name: str, values: Tensor, most: int) -> None:
    if (largest := int(values.max())) > most:
        raise ValueError(f"{name} must be from 0 to {most}, got {largest}")


def check_beside(name: str, tensor: Tensor, codes: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        got = getattr(tensor, "dtype", type(tensor).__name__)
        raise ValueError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, got {got}")
    if tensor.device != codes.device:
        raise ValueError(f"{name} must be on {codes.device} as codes is, got {tensor.device}")


def power_of_two(exponents: Tensor) -> Tensor:
    """In fp64, and exact."""
    return (exponents.long() + 1023 << 52).view(torch.float64)


def _bits(places: Places) -> list[list[int]]:
    return [[(place + 16 * upper) % 32 for place in register] for register in places for upper in (0, 1)]


@cache
def _spread(places: Places) -> list[int]:
    """What each code adds to a word as its first weight, then as its second, and so on."""
    return [sum((code >> i & 1) << at for i, at in enumerate(bits)) for bits in _bits(places) for code in range(16)]


def encode(codes: Tensor, scales: Tensor, layout: Layout, places: Places) -> tuple[Tensor, Tensor]:
    """Some units' granules and headers. `scales` has the same number of bytes for each span of a row."""
    table = torch.tensor(_spread(places), device=codes.device).int()
    keys = to_lanes(codes, layout.granules).unflatten(3, (8, 8)) + torch.arange(0, 128, 16, device=codes.device).int()
    words = table.index_select(0, keys.flatten()).view_as(keys).sum(4, dtype=torch.int32)
    row_bytes = scales.shape[1] // -(-layout.k // layout.span) * max(1, GRANULE_COLUMNS // layout.span)
    return words.view(torch.uint8).flatten(2), by_granule(scales, layout.headers, row_bytes).flatten(2)


def decode(granules: Tensor, headers: Tensor, layout: Layout, places: Places) -> tuple[Tensor, Tensor]:
    """The codes and the scales' bytes, padded to whole headers."""
    words = granules.view(torch.int32).unflatten(2, (UNIT_ROWS, 8))
    codes = [(words >> a & 1 | (words >> b & 1) << 1 | (words >> c & 1) << 2 | (words >> d & 1) << 3).byte()
             for a, b, c, d in _bits(places)]  # fmt: skip
    matrix = from_lanes(torch.stack(codes, 4).flatten(3))
    return pad(matrix, (0, -matrix.shape[1] % layout.span)), by_row(headers.unflatten(2, (UNIT_ROWS, -1))).contiguous()


def store_factors(factors: Tensor) -> Tensor:
    """What each row's sums are multiplied by at the end."""
    return pad(factors.float().flatten(), (0, -len(factors) % UNIT_ROWS)).view(torch.uint8)
