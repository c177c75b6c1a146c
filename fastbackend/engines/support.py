"""Which GPUs, drivers and layers the adapters take. An objection is the reason to leave one to stock code.

Nothing here imports an engine.
"""

import torch

from fastbackend.ops.chips import BLACKWELL, HOPPER, max_head_size
from fastbackend.ops.switches import is_on

EXPERIMENTAL_SM100 = "FASTBACKEND_EXPERIMENTAL_SM100"

# By the name of the distribution.
ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}

# The major version of CUDA that the library links, and the first drivers that have it.
_CUDA, _DRIVER = 13, 580

_DTYPES = (torch.bfloat16, torch.float16)

MAX_REQUESTS = 16384  # in a plan for attention


def experimental_sm100() -> bool:
    return is_on(EXPERIMENTAL_SM100)


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None where there is no driver. Asking does not initialize CUDA."""
    from cuda.bindings import driver

    try:
        _, version = driver.cuDriverGetVersion()
    except RuntimeError:
        return None
    return (version // 1000, version % 1000 // 10) if version else None


def driver_objection() -> str | None:
    """An engine built for CUDA 12 runs on a driver that would refuse our first launch."""
    version = driver_cuda_version()
    if version is None or version[0] >= _CUDA:
        return None
    return (
        f"the driver runs CUDA up to {version[0]}.{version[1]}, and the kernels need {_CUDA}.0: "
        f"install driver {_DRIVER} or newer"
    )


def chip_objection(capability: tuple[int, int] | None) -> str | None:
    """Why no kernel can run on this GPU and its driver. `capability` is None where there is no NVIDIA GPU."""
    opted_in = experimental_sm100()
    if capability is None:
        return "no NVIDIA GPU"
    if capability == HOPPER or (capability == BLACKWELL and opted_in):
        return driver_objection()
    if capability == BLACKWELL:
        return f"the kernels for compute capability 10.0 have never been run: {EXPERIMENTAL_SM100}=1 turns them on"
    return f"the GPU has compute capability {capability[0]}.{capability[1]}, and the kernels need 9.0"


def dtype_objection(dtype: torch.dtype) -> str | None:
    return None if dtype in _DTYPES else f"the model is {dtype}"


def head_size_objection(head_size: int, capability: tuple[int, int]) -> str | None:
    largest = max_head_size(capability)
    return f"the head size is not a multiple of 8 up to {largest}" if head_size % 8 or head_size > largest else None


def linear_objection(input_size: int, dtype: torch.dtype) -> str | None:
    if dtype not in _DTYPES:
        return f"the weight is {dtype}"
    return "the input size is not a multiple of 8" if input_size % 8 else None


def invariance_objection(capability: tuple[int, int]) -> str | None:
    return None if capability == HOPPER else "batch invariance needs compute capability 9.0"


def packing_objection(capability: tuple[int, int]) -> str | None:
    return None if capability == HOPPER else "packed weights need compute capability 9.0"


def e4m3_objection(capability: tuple[int, int]) -> str | None:
    return None if capability == HOPPER else "the FP8 kernels need compute capability 9.0"


def e4m3_linear_objection(input_size: int) -> str | None:
    return "the input size is not a multiple of 16" if input_size % 16 else None


def e4m3_cache_objection(head_size: int) -> str | None:
    return "with an FP8 cache the head size must be a multiple of 16" if head_size % 16 else None


def mask_objection(capability: tuple[int, int]) -> str | None:
    return None if capability == HOPPER else "chunks, ranges and trees need compute capability 9.0"


def four_bit_objection(capability: tuple[int, int]) -> str | None:
    return None if capability == HOPPER else "the 4-bit kernels need compute capability 9.0"


def int4_linear_objection(input_size: int, group_size: int) -> str | None:
    if group_size not in (32, 64, input_size) and group_size % 128:
        return "the group size is not 32, 64, a multiple of 128 or a whole row"
    return "the input size is not a multiple of 32" if input_size % 32 else None


def experts_objection(capability: tuple[int, int]) -> str | None:
    return None if capability == HOPPER else "the kernels for experts need compute capability 9.0"


def norm_objection(hidden_size: int) -> str | None:
    return "the hidden size is not a multiple of 8 up to 16384" if hidden_size % 8 or hidden_size > 16384 else None


def rope_objection(head_size: int, rotary_size: int, pairs_halves: bool = True) -> str | None:
    if not pairs_halves or rotary_size != head_size or head_size % 16:
        return "RoPE does not pair the halves of a head whose size is a multiple of 16"
    return None


def heads_are_aligned(x: torch.Tensor) -> bool:
    """Whether attention can read these 16-bit [tokens, heads, D] where they lie."""
    tokens, heads, channels = x.stride()
    return channels == 1 and not (tokens % 8 or heads % 8 or x.storage_offset() % 8)
