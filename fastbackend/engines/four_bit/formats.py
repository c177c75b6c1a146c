"""How checkpoints store a 4-bit matrix of N outputs and K inputs. The first code of a word is in its lowest bits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbackend import PackedWeight, pack_fp4, pack_int4

# Where in an AWQ word each of its eight outputs is.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


class Format(NamedTuple):
    kind: str  # in the start-up line
    codes: str  # the name of a layer's parameter, as are the next two
    scales: str
    others: tuple[str, ...]  # that a layer may have too
    pack: Callable[[Any], PackedWeight]  # from a layer that holds its shard of the checkpoint
    group_size: int | None = None  # None leaves it to the checkpoint's settings


def nibbles(words: Tensor) -> Tensor:
    """A uint8 for each code, along the last dimension."""
    pairs = words.contiguous().flatten().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).view(len(words), -1)


def awq_nibbles(words: Tensor) -> Tensor:
    return nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.t().contiguous()


def _pack_awq(layer: Any) -> PackedWeight:
    """Codes [K, N/8], scales [K/g, N] and zero points [K/g, N/8]."""
    codes, zeros = awq_nibbles(layer.qweight.data), awq_nibbles(layer.qzeros.data)
    return pack_int4(*map(_transposed, (codes, layer.scales.data, zeros)))


def _pack_gptq(zeros_offset: int | None, layer: Any) -> PackedWeight:
    """Codes [K/8, N], scales [K/g, N] and zero points [K/g, N/8], which are `zeros_offset` short or not read."""
    zeros = None if zeros_offset is None else _transposed(nibbles(layer.qzeros.data) + zeros_offset)
    return pack_int4(nibbles(layer.qweight.data.t()), _transposed(layer.scales.data), zeros)


def _pack_compressed_int4(layer: Any) -> PackedWeight:
    """Codes [N, K/8], scales [N, K/g] and perhaps zero points [N/8, K/g]. Both kinds of integer have 8 added."""
    codes, zeros = nibbles(layer.weight_packed.data), getattr(layer, "weight_zero_point", None)
    if zeros is not None:
        zeros = _transposed(nibbles(zeros.data.t())[:, : len(codes)])
    return pack_int4(codes, layer.weight_scale.data, zeros)


def _pack_mxfp4(layer: Any) -> PackedWeight:
    """Codes [N, K/2] and exponents [N, K/32]."""
    return pack_fp4(nibbles(layer.weight_packed.data), layer.weight_scale.data, dtype=layer.params_dtype)


def _pack_nvfp4(layer: Any, codes: Tensor, global_scales: Tensor) -> PackedWeight:
    """Codes [N, K/2], scales [N, K/16], and a global scale for each of the projections that the layer merges."""
    by_row = torch.cat([scale.expand(rows) for scale, rows in zip(global_scales, layer.logical_widths, strict=True)])
    return pack_fp4(nibbles(codes), layer.weight_scale.data, by_row, dtype=layer.params_dtype)


def _pack_compressed_nvfp4(layer: Any) -> PackedWeight:
    return _pack_nvfp4(layer, layer.weight_packed.data, 1 / layer.weight_global_scale.data)


def _pack_modelopt_nvfp4(layer: Any) -> PackedWeight:
    return _pack_nvfp4(layer, layer.weight.data, layer.weight_scale_2.data)


AWQ = Format("INT4", "qweight", "scales", ("qzeros",), _pack_awq)
SYMMETRIC_GPTQ, GPTQ_V1, GPTQ_V2 = (
    Format("INT4", "qweight", "scales", ("qzeros", "g_idx"), partial(_pack_gptq, offset)) for offset in (None, 1, 0)
)
COMPRESSED_INT4 = Format(
    "INT4", "weight_packed", "weight_scale", ("weight_zero_point", "weight_shape", "w_zp"), _pack_compressed_int4
)
MXFP4 = Format("FP4", "weight_packed", "weight_scale", (), _pack_mxfp4, 32)
# A checkpoint may have scales for 4-bit inputs. Hopper has no such MMA, and the engines do not read them either.
COMPRESSED_NVFP4 = Format(
    "FP4", "weight_packed", "weight_scale", ("weight_global_scale", "input_global_scale"), _pack_compressed_nvfp4, 16
)
MODELOPT_NVFP4 = Format("FP4", "weight", "weight_scale", ("weight_scale_2", "input_scale"), _pack_modelopt_nvfp4, 16)
