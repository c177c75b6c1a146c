"""Keeps a layer of experts right when SGLang writes new weights into it.

An update may bring any part of a layer, and need not ask for processing afterwards. So what must be done to a
parameter is done in its loader.
"""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from threading import RLock
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.overrides import handle_torch_function

from fastbackend.engines.experts import Experts
from fastbackend.engines.packing.stand_in import is_stand_in
from fastbackend.engines.parts import DISABLE
from fastbackend.engines.saving import note_rearranged

_NO_UPDATES = f"fastbackend has repacked the 4-bit experts, which cannot be updated: restart, or set {DISABLE}=experts"
_NO_DIRECT_UPDATES = f"a direct update would bypass fastbackend's experts: use no load_format, or set {DISABLE}=experts"
# A checkpoint's names are sorted, which mixes the writes to a layer's two stacks.
_OPEN_STACKS = 2


def _wrap_loader(parameter: Any, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the stock loader, and then that one's arguments."""
    name = "_weight_loader" if "_weight_loader" in vars(parameter) else "weight_loader"
    setattr(parameter, name, partial(wrapper, parameter.weight_loader))


def part_gate_from_up(layer: Any) -> None:
    """For gpt-oss, which loads a whole stack at once. Each rank's share of the rows gets gate before up."""

    def load(stock: Callable[..., Any], parameter: Tensor, loaded: Tensor, *args: Any, **kwargs: Any) -> Any:
        halves = loaded.unflatten(1, (layer.moe_tp_size, -1, 2)).transpose(2, 3)
        # Stock code would put any padding after both halves.
        parted = loaded.new_zeros(*halves.shape[:3], parameter.shape[1] // 2, *halves.shape[4:])
        parted[:, :, :, : halves.shape[3]] = halves
        return stock(parameter, parted.flatten(1, 3), *args, **kwargs)

    note_rearranged(layer, "experts")
    layer._direct_weight_update_error = _NO_DIRECT_UPDATES
    for parameter in layer.w13_weight, layer.w13_weight_bias:
        _wrap_loader(parameter, load)


def follow_scales(layer: Any, described: Experts) -> None:
    """Where gate and up have one FP8 scale each, the kernel reads a copy of another shape."""

    def load(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        described.prepare(layer)
        return result

    _wrap_loader(layer.w13_weight_scale, load)
    if layer.w13_weight_scale.shape[1:] == (2,):
        layer._direct_weight_update_error = _NO_DIRECT_UPDATES


def refuse_updates(layer: Any) -> None:
    """Frees what the packed weights were made from. Models still read the parameters' names and dtypes."""
    layer._derived_weight_cache_error = _NO_UPDATES
    for name, loaded in list(layer.named_parameters(recurse=False)):
        if name.startswith(("w13_", "w2_")):
            # A bias may be in use as it is.
            kept: Any = nn.Parameter(loaded.data if "bias" in name else loaded.new_empty(0, 0, 0), requires_grad=False)
            kept.weight_loader = _refuse
            setattr(layer, name, kept)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(_NO_UPDATES)


def gather_writes(model: Any, layers: Iterable[Any]) -> None:
    """Each write to a packed stack would repack all of it, so those of one `load_weights` are made together."""
    writes = _Writes()
    for layer in layers:
        for weight in filter(is_stand_in, (layer.w13_weight, layer.w2_weight)):
            _wrap_loader(weight, writes.add)
    stock_load = model.load_weights

    @wraps(stock_load)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        writes.gathering = True
        try:
            result = stock_load(*args, **kwargs)
            writes.make(keep=0)
            return result
        finally:
            writes.gathering = False
            writes.waiting.clear()

    model.load_weights = load_weights


class _Writes:
    def __init__(self) -> None:
        self.gathering = False
        self.waiting: dict[Tensor, list[Callable[[Tensor], Any]]] = {}
        self._lock = RLock()  # Some models load on several threads.

    def add(self, stock: Callable[..., Any], weight: Tensor, loaded: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.gathering:
            return stock(weight, loaded, *args, **kwargs)
        kept = loaded.clone()  # A loader may use its buffer again.
        with self._lock:
            self.waiting.setdefault(weight, []).append(lambda dense: stock(dense, kept, *args, **kwargs))
            return self.make(keep=_OPEN_STACKS)

    def make(self, keep: int) -> None:
        while len(self.waiting) > keep:
            weight = next(iter(self.waiting))
            _write(weight, self.waiting.pop(weight))


def _write(weight: Tensor, writes: list[Callable[[Tensor], Any]]) -> None:
    def write_all(dense: Tensor) -> None:
        vars(dense).update(vars(weight))  # The loader reads the parameter's attributes.
        for write in writes:
            write(dense)

    # To the stand-in this is one operation, for which it lends its values.
    handle_torch_function(write_all, (weight,), weight)
