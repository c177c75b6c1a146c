"""Parts of vLLM that peers need. Loading one file is seconds faster than importing the package."""

from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch


def vllm_file(name: str) -> str:
    if not (vllm := find_spec("vllm")) or not vllm.origin:
        raise FileNotFoundError("needs vLLM")
    return str(Path(vllm.origin).with_name(name))


@cache
def vllm_kernels(namespace: str = "_C") -> Any:
    """They are missing from what this returns if vLLM is not installed."""
    with suppress(OSError):
        torch.ops.load_library(vllm_file("_C_stable_libtorch.abi3.so"))
    return getattr(torch.ops, namespace)
