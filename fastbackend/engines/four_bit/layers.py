"""Which 4-bit layers we take, and the method that runs them.

Stock code builds each layer and loads its shard of the checkpoint. It would then repack that for its own kernel, so a
layer gets our method as soon as it is built.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbackend import PackedWeight, linear
from fastbackend.engines.four_bit.formats import Format
from fastbackend.engines.held import hold, packed_weight
from fastbackend.engines.hooks import replaced
from fastbackend.engines.report import Report
from fastbackend.engines.saving import note_rearranged
from fastbackend.engines.support import dtype_objection, int4_linear_objection

# The others may bring tensors that stock code has repacked already.
_CHECKPOINT_LOADERS = {
    *("auto", "hf", "pt", "npcache", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("mistral", "dummy"),
}


class Verdict(NamedTuple):
    """Kept by each 4-bit layer as `four_bit`, since loading removes what it was reached on."""

    kind: str
    objection: str | None

    def count_in(self, report: Report) -> None:
        report.decide("linear" if self.objection else f"{self.kind} linear", self.objection)


class FourBitMethod:
    """Each engine adds its base class, and `process_weights_after_loading`."""

    after_gemm = False

    def __init__(self, stored: Format) -> None:
        self.stored = stored

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("fastbackend's 4-bit method takes over a layer whose weights exist")

    def hold_packed(self, layer: Any) -> None:
        packed = self.stored.pack(layer)
        # Cut from a larger block of the scratch memory, the weight would keep all of that from the KV cache.
        torch.cuda.empty_cache()
        hold(layer, PackedWeight(packed.data.clone(), packed.extra.clone(), packed.layout))
        note_rearranged(layer, "linear")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x.contiguous(), packed_weight(layer), bias, constant_weight=True, after_gemm=self.after_gemm)


def verdict_of(layer: Any) -> Verdict | None:
    return getattr(layer, "four_bit", None)


def class_path(instance: object) -> str:
    """Tells a class from its subclasses, with no need to import it for a model that is not quantized."""
    return f"{type(instance).__module__}:{type(instance).__name__}"


def loader_objection(load_format: str) -> str | None:
    if load_format in _CHECKPOINT_LOADERS:
        return None
    return f"the load format {load_format} may hold weights in stock's layout"


def layer_objection(layer: Any, stored: Format, settings: Any) -> str | None:
    """`settings` is the engine's object with an integer format's `group_size`, which is -1 for a whole row."""
    n = getattr(layer, "output_size_per_partition", layer.output_size)
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    group = stored.group_size or settings.group_size
    parameters = dict(layer.named_parameters(recurse=False))
    if (bits := parameters[stored.codes].nbytes * 8 // (n * k)) != 4:
        return f"the weights have {bits} bits"
    if "weight_g_idx" in parameters or (getattr(settings, "desc_act", False) and group > 0):
        return "act-order has reordered the input channels"
    if unknown := sorted(parameters.keys() - {stored.codes, stored.scales, *stored.others, "bias"}):
        return f"the layer also has {', '.join(unknown)}"
    group = group if group > 0 else k
    if k % group:
        return "the input size is not a multiple of the group size"
    if parameters[stored.scales].numel() * group != n * k:
        return "the scales are laid out for another kernel"
    return dtype_objection(layer.params_dtype) or (int4_linear_objection(k, group) if stored.kind == "INT4" else None)


@contextmanager
def after_building(classes: tuple[type, ...], visit: Callable[[Any], None]) -> Iterator[None]:
    """Inside this context, `visit` gets each layer of these classes once its parameters exist."""

    def visiting(stock_init: Callable[..., None]) -> Callable[..., None]:
        @wraps(stock_init)
        def init(layer: Any, *args: Any, **kwargs: Any) -> None:
            stock_init(layer, *args, **kwargs)
            visit(layer)

        return init

    with ExitStack() as stack:
        for layer_class in classes:
            stack.enter_context(replaced(layer_class, "__init__", visiting(vars(layer_class)["__init__"])))
        yield
