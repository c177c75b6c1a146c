"""bf16 in 12 bits, with every bit kept. csrc/gemm/formats/lossless.cuh describes a granule."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastbackend.ops.packed.layout import Layout, from_lanes, to_lanes

_CODES = 512  # where they start in a granule, after the low bytes
_ESCAPES, _HEADER_BYTES = 8, 16  # where they start in a header, after the bases
_OWN_ESCAPES = 4  # that a header has room for
_LISTED = 0x800080  # in the place of a granule's first two escapes
_CODE_BITS = 0x87878787 - (1 << 32)
# With more escapes than one in this many weights, a plain matrix is faster.
WEIGHTS_PER_ESCAPE = 256


def _list_capacity(layout: Layout) -> int:
    return layout.n * layout.k // (2 * WEIGHTS_PER_ESCAPE) // 8 * 8 + 256


def _bases(exponents: Tensor) -> Tensor:
    """The lowest of the eight values that each row of a granule can hold. An outlier does not drag them up."""

    def below(top: Tensor) -> tuple[Tensor, Tensor]:
        base = top.clamp(min=7) - 7
        return base, (exponents - base > 7).sum(3, keepdim=True, dtype=torch.uint8)

    top = exponents.amax(3, keepdim=True)
    usual = top.sort(1).values[:, (top.shape[1] - 1) // 2, None] + 1
    (high, high_escapes), (low, low_escapes) = below(top), below((exponents * (exponents <= usual)).amax(3, True))
    return torch.where(low_escapes < high_escapes, low, high)


def _store_escapes(headers: Tensor, places: Tensor, flips: Tensor, overflow: Tensor, used: int) -> int:
    """Returns how much of `overflow` is then in use, or would be."""
    slots = headers.view(-1, _HEADER_BYTES).view(torch.int16)[:, _ESCAPES // 2 :]
    owners, entries = places // 512, (places % 512 << 7 | flips).short()
    first = torch.searchsorted(owners, owners)
    rank = torch.arange(len(owners), device=owners.device) - first
    slots[owners, rank % _OWN_ESCAPES] = entries
    crowded = (torch.searchsorted(owners, owners, right=True) - first > _OWN_ESCAPES).nonzero()[:, 0]
    if len(crowded) == 0:
        return used
    starts = rank[crowded] == 0
    at = used + torch.arange(len(crowded), device=owners.device) + starts.cumsum(0) - 1  # a zero ends each list
    used = int(at[-1]) + 2
    if used <= len(overflow):
        overflow[at] = entries[crowded]
        heads = torch.stack([torch.full_like(at[starts], _LISTED), at[starts]], 1)
        slots[owners[crowded][starts]] = heads.int().view(torch.int16)
    return used


def encode(weight: Tensor, layout: Layout, most_escapes: int) -> tuple[Tensor, Tensor] | None:
    """The data and the overflow list, or None if the escapes are too many."""
    data = layout.new_data(_HEADER_BYTES, weight.device)
    all_granules, all_headers = layout.parts(data)
    overflow, used = weight.new_zeros(_list_capacity(layout), dtype=torch.int16), 1  # no list starts at 0
    is_real = to_lanes(weight.new_ones(8, layout.k, dtype=torch.bool), layout.granules)
    for units, rows in layout.chunks():
        both = to_lanes(weight[rows].view(torch.int16), layout.granules).view(torch.uint8)
        granules, exponents = all_granules[units], both[..., 1::2] & 0x7F
        bases = _bases(exponents)
        offsets = exponents - bases
        fits = offsets <= 7
        words = (offsets * fits | both[..., 1::2] & 0x80).view(torch.int32)
        codes = words[..., ::2] | words[..., 1::2] >> 4 & 0x0FFFFFFF | words[..., 1::2] << 28
        granules[..., :_CODES] = both[..., ::2].flatten(2)
        granules[..., _CODES:] = codes.view(torch.uint8).flatten(2)
        headers = pad(bases[..., 0], (0, _HEADER_BYTES - _ESCAPES))

        escaped = is_real > fits
        most_escapes -= int(escaped.sum(3, dtype=torch.uint8).sum())
        if most_escapes < 0:
            return None
        places = escaped.view(-1).nonzero()[:, 0]
        flips = exponents.view(-1)[places] ^ bases.view(-1)[places // 64]
        used = _store_escapes(headers, places, flips, overflow, used)
        if used > len(overflow):
            return None
        all_headers[units] = headers
    return data, overflow.view(torch.uint8)


def _escapes(headers: Tensor, overflow: Tensor) -> tuple[Tensor, Tensor]:
    """Each one's granule, and its entry."""
    slots = headers[..., _ESCAPES:].flatten(0, 1).clone(memory_format=torch.contiguous_format)
    own, listed = slots.view(torch.int16), slots.view(torch.int32)[:, 0] == _LISTED
    owners, rank = ((own != 0) & ~listed[:, None]).nonzero().unbind(1)
    found = [(owners, own[owners, rank])]
    owners = listed.nonzero()[:, 0]
    at = slots.view(torch.int32)[owners, 1].long()
    while len(at):
        found.append((owners, overflow[at]))
        goes_on = overflow[at + 1] != 0
        owners, at = owners[goes_on], at[goes_on] + 1
    return torch.cat([owners for owners, _ in found]), torch.cat([entries for _, entries in found]).int() & 0xFFFF


def decode(granules: Tensor, headers: Tensor, extra: Tensor) -> Tensor:
    """Of some units."""
    codes = granules[..., _CODES:].view(torch.int32)
    words = torch.stack([codes, codes << 4 | codes >> 28 & 0xF], 3) & _CODE_BITS
    high = words.view(torch.uint8).view(*granules.shape[:2], 8, 64)
    high += headers[..., :_ESCAPES, None]
    owners, entries = _escapes(headers, extra.view(torch.int16))
    high.view(-1)[512 * owners + (entries >> 7)] ^= (entries & 0x7F).byte()
    both = torch.stack([granules[..., :_CODES].unflatten(2, (8, 64)), high], 4)
    return from_lanes(both.flatten(3).view(torch.int16)).view(torch.bfloat16)
