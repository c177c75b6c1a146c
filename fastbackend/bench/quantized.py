"""Rounds a matrix to 4 bits as checkpoints do: to the nearest value, with scales from each group's extremes."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastbackend import PackedWeight, pack_fp4, pack_int4

MXFP4_GROUP, NVFP4_GROUP = 32, 16
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
_LARGEST_E4M3 = 448


def _in_groups(matrix: Tensor, groups: int) -> Tensor:
    return matrix.unflatten(1, (groups, -1))


class Int4(NamedTuple):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None

    @classmethod
    def of(cls, weight: Tensor, group_size: int, with_zeros: bool, dtype: torch.dtype) -> "Int4":
        values = _in_groups(weight.float(), weight.shape[1] // group_size)
        least, most = values.aminmax(dim=-1, keepdim=True)
        scales = ((most - least) / 15 if with_zeros else most.maximum(-least) / 7.5).to(dtype)
        zeros = (-least / scales).round_().clamp_(0, 15) if with_zeros else None
        codes = (values / scales).round_().add_(8 if zeros is None else zeros).clamp_(0, 15)
        return cls(codes.byte().flatten(1), scales[..., 0], None if zeros is None else zeros[..., 0].byte())

    def values(self) -> Tensor:
        zeros = 8 if self.zeros is None else self.zeros[..., None]
        return _in_groups(self.codes, self.scales.shape[1]).float().sub_(zeros).mul_(self.scales[..., None]).flatten(1)

    def pack(self) -> PackedWeight:
        return pack_int4(self.codes, self.scales, self.zeros)


class Fp4(NamedTuple):
    codes: Tensor
    scales: Tensor  # MXFP4's exponents, or NVFP4's e4m3
    global_scale: Tensor | None
    dtype: torch.dtype

    @classmethod
    def of(cls, weight: Tensor, group_size: int, dtype: torch.dtype) -> "Fp4":
        values = _in_groups(weight.float(), weight.shape[1] // group_size)
        sizes = values.abs()
        most = sizes.amax(-1)
        if group_size == MXFP4_GROUP:
            scales, global_scale = (most.log2().floor() + 127 - 2).byte(), None
        else:
            global_scale = most.max().view(1) / (_E2M1[-1] * _LARGEST_E4M3)
            scales = (most / _E2M1[-1] / global_scale).clamp(2**-9, _LARGEST_E4M3).to(torch.float8_e4m3fn)
        steps = values.new_tensor(_E2M1)
        nearest = torch.bucketize(sizes / _factors(scales, global_scale), (steps[1:] + steps[:-1]) / 2, out_int32=True)
        return cls((nearest.byte() + 8 * (values < 0).byte()).flatten(1), scales, global_scale, dtype)

    def values(self) -> Tensor:
        table = torch.tensor([*_E2M1, *(-size for size in _E2M1)], device=self.codes.device)
        values = _in_groups(table[self.codes.int()], self.scales.shape[1])
        return values.mul_(_factors(self.scales, self.global_scale)).flatten(1)

    def pack(self) -> PackedWeight:
        return pack_fp4(self.codes, self.scales, self.global_scale, dtype=self.dtype)


def _factors(scales: Tensor, global_scale: Tensor | None) -> Tensor:
    return ((scales.float() - 127).exp2() if global_scale is None else scales.float() * global_scale)[..., None]
