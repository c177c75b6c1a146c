"""How an engine's layer holds a checkpoint's experts, before the engine's own kernels repack them.

A parameter's name is `w13_` or `w2_` and then what its `Format` says. Shapes are of one expert's N by K matrix.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from fastbackend.engines.four_bit.formats import awq_nibbles, nibbles

Reader = Callable[[Tensor], Tensor]


class Format(NamedTuple):
    kind: str  # in the start-up line, and empty for 16 bits
    weight: str = "weight"
    scale: str | None = None
    zeros: str | None = None  # which a symmetric checkpoint may lack
    read_codes: Reader | None = None  # as uint8 [N, K]
    read_zeros: Reader | None = None  # as uint8 [N, K/g] or longer. Without it, every zero point is 8
    transposed: bool = False  # whether the scales are [K/g, N]


def _along_rows(words: Tensor) -> Tensor:
    return nibbles(words.t())


def _awq(words: Tensor) -> Tensor:
    return awq_nibbles(words).t()


def _gptq_zeros(offset: int, words: Tensor) -> Tensor:
    return nibbles(words).t() + offset


def _compressed_zeros(words: Tensor) -> Tensor:
    return _along_rows(words).t()


PLAIN = Format("")
# The scales' shapes say whether they are by tensor, by channel or in blocks.
FP8 = Format("FP8", scale="weight_scale")
FP8_INVERSE = FP8._replace(scale="weight_scale_inv")
# Codes [N, K/2] and exponents [N, K/32].
MXFP4 = Format("FP4", scale="weight_scale", read_codes=nibbles)
# Codes [K, N/8] and zero points [K/g, N/8].
AWQ = Format("INT4", "qweight", "scales", "qzeros", _awq, _awq, transposed=True)
# Codes [K/8, N] and zero points [K/g, N/8].
SYMMETRIC_GPTQ = Format("INT4", "qweight", "scales", "qzeros", _along_rows, transposed=True)
GPTQ_V1, GPTQ_V2 = (SYMMETRIC_GPTQ._replace(read_zeros=partial(_gptq_zeros, offset)) for offset in (1, 0))
# Codes [N, K/8] and zero points [N/8, K/g]. Some releases transpose all three as they load.
COMPRESSED_INT4 = Format("INT4", "weight_packed", "weight_scale", "weight_zero_point", nibbles, _compressed_zeros)
TRANSPOSED_COMPRESSED_INT4 = GPTQ_V2._replace(weight="weight_packed", scale="weight_scale", zeros="weight_zero_point")
