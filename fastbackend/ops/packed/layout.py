"""What the packed formats share: granules of 8 rows by 64 of K, and their headers. See csrc/gemm/packing.h."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastbackend.ops.gemm_config import Kind, Operands

UNIT_ROWS, GRANULE_COLUMNS = 8, 64
# Packing goes in chunks of this many weights, which bounds its scratch memory.
_CHUNK = 1 << 24


class Layout(NamedTuple):
    """Decides the shapes of a `PackedWeight`'s tensors, and how they are read."""

    kind: int  # a `Kind`
    n: int
    k: int
    span: int = 0  # how many weights along K share a stored scale
    fp16: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.fp16 else torch.bfloat16

    @property
    def units(self) -> int:
        return -(-self.n // UNIT_ROWS)

    @property
    def granules(self) -> int:
        """Of a unit."""
        return -(-self.k // GRANULE_COLUMNS)

    @property
    def headers(self) -> int:
        """Of a unit. Two granules share one where a scale spans both."""
        return -(-self.k // max(GRANULE_COLUMNS, self.span))

    def new_data(self, header_bytes: int, device: torch.device) -> Tensor:
        unit_bytes = self.granules * self._granule_bytes + self.headers * header_bytes
        return torch.empty(self.units, unit_bytes, dtype=torch.uint8, device=device)

    @property
    def _granule_bytes(self) -> int:
        return UNIT_ROWS * GRANULE_COLUMNS * (12 if self.kind == Kind.LOSSLESS else 4) // 8

    def parts(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the granules and of the headers, both [units, along K, bytes]. The headers lie the other way."""
        size = self.units * self.granules * self._granule_bytes
        granules, headers = data.view(-1)[:size], data.view(-1)[size:]
        return granules.view(self.units, self.granules, -1), headers.view(self.headers, self.units, -1).transpose(0, 1)

    def operands(self, invariant: bool = False) -> Operands:
        return Operands(Kind(self.kind), self.n, self.k, invariant)

    def chunks(self) -> Iterator[tuple[slice, slice]]:
        """Some units, and their rows."""
        step = max(1, _CHUNK // (UNIT_ROWS * self.k))
        for first in range(0, self.units, step):
            yield slice(first, first + step), slice(UNIT_ROWS * first, UNIT_ROWS * (first + step))


def check_matrix(
    name: str, matrix: Tensor, dtype: torch.dtype, k_multiple: int, gated: bool
) -> tuple[int, int, int | None]:
    """Its rows in all, K, and E if it is a stack of experts."""
    if not isinstance(matrix, Tensor) or matrix.dtype != dtype:
        raise ValueError(f"{name} must be a {dtype} tensor, got {getattr(matrix, 'dtype', type(matrix).__name__)}")
    if matrix.ndim not in (2, 3) or 0 in matrix.shape or matrix.shape[-1] % k_multiple:
        raise ValueError(
            f"{name} must be [N, K] or [E, N, K], not empty and with K a multiple of {k_multiple}, "
            f"got {list(matrix.shape)}"
        )
    n, k = matrix.shape[-2:]
    if gated and n % 16:
        raise ValueError(f"{name} must hold as many rows of gate as of up, a multiple of 8 each, got {n} in all")
    if matrix.ndim == 2:
        return n, k, None
    if n % UNIT_ROWS:
        raise ValueError(f"{name} must have a multiple of {UNIT_ROWS} rows for each expert, got {n}")
    return len(matrix) * n, k, len(matrix)


def as_matrix(name: str, tensor: Tensor, codes: Tensor) -> Tensor:
    """A tensor that has a row for each of `codes`, with those of all experts in one dimension."""
    if codes.ndim == 2 or not isinstance(tensor, Tensor):
        return tensor
    if tensor.shape[:-1] != codes.shape[:-1]:
        raise ValueError(f"{name} must be [{len(codes)}, {codes.shape[1]}, groups], got {list(tensor.shape)}")
    return tensor.flatten(0, 1)


def by_granule(matrix: Tensor, granules: int, columns: int) -> Tensor:
    """[units, granules, 8, columns], padded with zeros."""
    padding = 0, granules * columns - matrix.shape[1], 0, -len(matrix) % UNIT_ROWS
    whole = pad(matrix, padding) if any(padding) else matrix
    return whole.reshape(-1, UNIT_ROWS, granules, columns).transpose(1, 2)


def by_row(granules: Tensor) -> Tensor:
    """The inverse of `by_granule`, with its padding."""
    return granules.transpose(1, 2).reshape(UNIT_ROWS * len(granules), -1)


def to_lanes(matrix: Tensor, granules: int) -> Tensor:
    """[units, granules, 8, 64]. A row belongs to four lanes in turn, and each gets two of every eight weights."""
    pairs = by_granule(matrix, granules, GRANULE_COLUMNS).unflatten(3, (8, 4, 2))
    return pairs.transpose(3, 4).contiguous().flatten(3)


def from_lanes(lanes: Tensor) -> Tensor:
    return by_row(lanes.unflatten(3, (4, 8, 2)).transpose(3, 4).flatten(3))
