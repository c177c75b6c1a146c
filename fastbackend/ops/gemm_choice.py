"""Which config runs a product: a measured one if a table has it, and otherwise the cost model's first."""

from functools import cache, lru_cache

import torch

from fastbackend.ops import gemm_config, tuning
from fastbackend.ops.chips import HOPPER
from fastbackend.ops.gemm_config import FORMATS, NOTHING, GemmConfig, Operands

# CPU tensors need only pass the library's checks, and on Blackwell the library chooses for itself.
_ANY_CONFIG = GemmConfig(128, 64, 1, NOTHING, 4)
_FORMAT_NAMES = {kind: name for name, kind in FORMATS.items()}


_likeliest = cache(gemm_config.likeliest)
_likeliest_for_blocks = cache(gemm_config.for_output_blocks)


def _rounded(m: int) -> int:
    """Tiles are multiples of 8 tokens, so the cost model need not run again for the sizes in between."""
    return -(-m // 8) * 8


def _has_choice(m: int, operands: Operands, device: int) -> bool:
    if device < 0 or min(m, operands.n, operands.k) == 0:
        return False
    hopper = torch.cuda.get_device_capability(device) == HOPPER
    if operands.invariant and not hopper:
        raise ValueError("x must be on a GPU of compute capability 9.0 while set_batch_invariant is on")
    return hopper


def best_config(m: int, operands: Operands, gated: bool, device: int, after_gemm: bool) -> GemmConfig:
    """The config to use, which `after_gemm` changes only in its stages.

    Behind a GEMM, half an SM lets the two overlap. Behind a norm or attention the memory bus is idle for longer, and
    the more weights that arrive meanwhile the better.
    """
    if not _has_choice(m, operands, device):
        return _ANY_CONFIG
    gpu = torch.cuda.get_device_properties(device)
    name = _FORMAT_NAMES.get(operands.kind)
    config = tuning.lookup(gpu.name, m, operands.n, operands.k, gated, name) if name else None
    if config is None or gemm_config.problem(config, operands):
        config = _likeliest(_rounded(m), operands, gpu.multi_processor_count)
    return config if after_gemm else gemm_config.deepened(config, m, operands, gpu.multi_processor_count)


@lru_cache(maxsize=1 << 16)
def config_for_output_blocks(m: int, operands: Operands, device: int) -> GemmConfig | None:
    """A config for a gated product that quantizes its own output in blocks, or None if two launches are faster."""
    if not _has_choice(m, operands, device):
        return None
    config = best_config(m, operands, True, device, True)
    if gemm_config.holds_output_blocks(config, operands):
        return config
    return _likeliest_for_blocks(_rounded(m), operands, torch.cuda.get_device_properties(device).multi_processor_count)
