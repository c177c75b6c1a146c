"""Loads the compiled library and registers its entry points as torch custom ops."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

_ops = torch.library.Library("fastbackend", "DEF")
_launches: defaultdict[str, int] = defaultdict(int)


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
    if entry_point(name)(first, *others):
        _launches[name] += 1
    return first.is_cuda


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
        # The dispatcher adds 3 us or more, which a server is spared. Torch has no public way to ask whether a
        # dispatch mode is watching, so one sees these ops only while gradients are on, as they are by default.
        first = arguments[0]
        if is_compiling() or is_grad_enabled() or type(first) not in (Tensor, Parameter):
            return op(*arguments)
        return run(*arguments) if first.is_cuda and not has_torch_function_unary(first) else op(*arguments)

    return call
