"""Loads the compiled library and registers its entry points as torch custom ops."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_compiling
from torch.nn import Parameter

_ops = torch.library.Library("fastbackend", "DEF")
_launches: defaultdict[str, int] = defaultdict(int)
_last_launch = ""


def library_path() -> Path:
    return Path(str(files("fastbackend") / "libfastbackend.so"))


@cache
def entry_point(name: str) -> Callable[..., Any]:
    """A function of the compiled library. Loading it needs no GPU or driver."""
    return _module()[name]


@cache
def _module() -> Any:
    import tvm_ffi  # not at the top, because importing it probes CUDA

    return tvm_ffi.load_module(str(library_path()))


def launch(name: str, first: Tensor, *others: object) -> bool:
    """Check the arguments and launch the kernel. False means that they are valid CPU tensors, left to the caller."""
    global _last_launch
    if entry_point(name)(first, *others):
        _launches[name] += 1
        _last_launch = name
    return first.is_cuda


def last_launch() -> str:
    """The kernel that this process launched last. A hint for speed: it may have been on another stream."""
    return _last_launch


def launch_counts() -> dict[str, int]:
    """How often this process has launched each kernel. A captured launch counts once, however often it is replayed."""
    return dict(_launches)


def _returns_nothing(*arguments: object) -> None:
    return None


def define_op(schema: str, run: Callable[..., Any], fake: Callable[..., Any] = _returns_nothing) -> Callable[..., Any]:
    """Register `torch.ops.fastbackend.<name>`, and return a function that calls it."""
    name = _ops.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _ops.impl(name, run, "CPU")
    _ops.impl(name, run, "CUDA")
    torch.library.register_fake(f"fastbackend::{name}", fake, lib=_ops)
    op: Callable[..., Any] = getattr(torch.ops.fastbackend, name).default

    def call(*arguments: Any) -> Any:
        # With nothing tracing, the dispatcher would only add several microseconds on the way to `run`.
        first = arguments[0]
        traced = is_compiling() or type(first) not in (Tensor, Parameter) or _len_torch_dispatch_stack()
        return op(*arguments) if traced or not first.is_cuda else run(*arguments)

    return call
