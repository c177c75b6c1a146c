"""Which config runs a product: a measured one if a table has it, and otherwise the cost model's first."""

from functools import cache

import torch

from fastbackend.ops import tuning
from fastbackend.ops.chips import HOPPER
from fastbackend.ops.gemm_config import NOTHING, GemmConfig, Operands, deepened, ranked, suits, sums_in_order

# CPU tensors need only pass the library's checks, and on Blackwell the library chooses for itself.
_ANY_CONFIG = GemmConfig(128, 128, 1, NOTHING, 4)


@cache
def _likeliest_config(m: int, n: int, k: int, sm_count: int, operands: Operands, invariant: bool) -> GemmConfig:
    configs = ranked(m, n, k, sm_count, operands)
    return next(config for config in configs if not invariant or sums_in_order(config, k, operands))


def best_config(
    m: int, n: int, k: int, gated: bool, operands: Operands, device: int, invariant: bool, after_gemm: bool
) -> GemmConfig:
    """The config to use, which `after_gemm` changes only in its stages.

    Behind a GEMM, half an SM lets the two overlap. Behind a norm or attention the memory bus is idle for longer, and
    the more weights that arrive meanwhile the better.
    """
    if device < 0 or min(m, n, k) == 0:
        return _ANY_CONFIG
    if torch.cuda.get_device_capability(device) != HOPPER:
        if invariant:
            raise ValueError("x must be on a GPU of compute capability 9.0 while set_batch_invariant is on")
        return _ANY_CONFIG
    gpu = torch.cuda.get_device_properties(device)
    # Tiles are multiples of 8 tokens, so the cost model need not run again for the sizes in between.
    sm_count, rounded = gpu.multi_processor_count, -(-m // 8) * 8
    config = tuning.lookup(gpu.name, m, n, k, gated, operands != Operands.SIXTEEN_BITS)
    if config is None or not (sums_in_order if invariant else suits)(config, k, operands):
        config = _likeliest_config(rounded, n, k, sm_count, operands, invariant)
    return config if after_gemm else deepened(config, m, n, operands.words(k), sm_count)
