"""A tensor that has a weight's shape, dtype and name, while the values are kept elsewhere.

Views of a stand-in are stand-ins. Any other operation runs on dense values that its `Keeper` lends for that one call.
What gets past `__torch_function__` finds a single NaN.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fastbackend.engines.parts import PACK

_FACTS = {
    *("shape", "dtype", "device", "layout", "ndim", "nbytes", "itemsize", "size", "dim", "numel", "nelement"),
    *("element_size", "get_device", "__len__", "requires_grad", "requires_grad_", "grad", "grad_fn"),
    *("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_quantized", "is_mkldnn", "is_leaf", "is_inference"),
    *("is_floating_point", "is_complex", "new_empty", "new_zeros", "empty_like", "zeros_like"),
}
_STRIDES = {"stride", "is_contiguous", "storage_offset"}
_VIEWS = {"data", "detach", "narrow", "select", "t", "T", "transpose", "unsqueeze", "view"}
_OVERWRITES = {"copy_", "fill_", "zero_", "uniform_", "normal_"}
# These hand out the address of dense values, or change what the tensor is.
_SEIZURES = {
    *("data_ptr", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "share_memory_", "storage"),
    *("set_", "resize_", "as_strided_", "t_", "transpose_", "squeeze_", "unsqueeze_"),
}


class Use(Enum):
    OVERWRITE = auto()  # every value, without reading any
    WRITE = auto()
    UNKNOWN = auto()  # most likely a read


class Keeper(Protocol):
    blank: Tensor  # eight bytes of NaN, on the weight's device

    def lend(self, use: Use) -> AbstractContextManager[Tensor]:
        """The values, with whatever the caller does to them kept afterwards."""

    def surrender(self, operation: str) -> None:
        """Call `restore`, or raise."""

    def storage(self) -> torch.UntypedStorage: ...


class _Place(NamedTuple):
    keeper: Keeper
    twin: Tensor  # on the meta device: which of the weight's values the stand-in covers
    kind: type[Tensor]  # what it would be without us

    def within(self, dense: Tensor) -> Tensor:
        return _like(self.twin, dense.untyped_storage())


# By identity, since engines copy a parameter's class and attributes to other tensors, which must stay ordinary.
_places = WeakIdKeyDictionary()


class _StandIn:
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "__cuda_array_interface__")
        if torch.compiler.is_dynamo_compiling():
            if name not in _FACTS:
                raise RuntimeError(f"compiled code reads a packed weight directly: unset {PACK}")
            return super().__torch_function__(function, types, args, kwargs or {})  # type: ignore[misc]
        # Outside the code that it traces, the compiler only describes the tensor.
        if name in _FACTS or torch.compiler.is_compiling():
            return nn.Parameter.__torch_function__(function, types, args, kwargs or {})
        return _run(function, name, args, kwargs or {})


@cache
def _stand_in_class(kind: type[Tensor]) -> type[Tensor]:
    return type(f"Packed{kind.__name__}", (_StandIn, kind), {})


def stand_in(weight: Tensor, keeper: Keeper) -> None:
    """Drop the tensor's values. It stays the same object, with its attributes and methods."""
    twin = torch.empty_like(weight, device="meta")
    weight.data = _blank(keeper, twin)
    _enlist(weight, keeper, twin)


def is_stand_in(tensor: Tensor) -> bool:
    return tensor in _places


def stand_ins(keeper: Keeper) -> list[Tensor]:
    return [tensor for tensor, place in list(_places.items()) if place.keeper is keeper]


def restore(keeper: Keeper, dense: Tensor) -> None:
    """Make each of its stand-ins an ordinary view of `dense`."""
    for tensor in stand_ins(keeper):
        place = _places.pop(tensor)
        tensor.__class__ = place.kind
        tensor.data = place.within(dense)


def _enlist(tensor: Tensor, keeper: Keeper, twin: Tensor) -> Tensor:
    _places[tensor] = _Place(keeper, twin, type(tensor))
    tensor.__class__ = _stand_in_class(type(tensor))
    return tensor


def _blank(keeper: Keeper, twin: Tensor) -> Tensor:
    return keeper.blank.view(twin.dtype)[0].expand(twin.shape).detach()


def _view(keeper: Keeper, twin: Tensor) -> Tensor:
    return _enlist(_blank(keeper, twin), keeper, twin)


def _like(view: Tensor, storage: torch.UntypedStorage) -> Tensor:
    empty = torch.empty(0, dtype=view.dtype, device=storage.device)
    return empty.set_(storage, view.storage_offset(), view.shape, view.stride())


def _map(change: Callable[[Tensor], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(_map(change, branch) for branch in tree)
    if type(tree) is dict:
        return {key: _map(change, branch) for key, branch in tree.items()}
    return change(tree) if isinstance(tree, Tensor) else tree


def _run(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors: list[Tensor] = []
    _map(tensors.append, (args, kwargs))
    found: list[_Place] = [_places[tensor] for tensor in tensors if tensor in _places]
    if not found:
        return nn.Parameter.__torch_function__(function, (), args, kwargs)
    first = found[0] if args and isinstance(args[0], Tensor) and args[0] in _places else None
    assigns = function.__name__ == "__set__"
    if first and assigns and len(found) == 2 and _same(*found):
        return None  # `weight.data = weight.data`, as in `Module.to`
    if first and (assigns or name in _SEIZURES):
        for keeper in {place.keeper for place in found}:
            keeper.surrender(f"assigning to .{name}" if assigns else name)
        return function(*args, **kwargs)
    if first and len(found) == 1:
        if name == "untyped_storage":  # vLLM asks which memory a sleep may discard.
            return first.keeper.storage()
        if name in _STRIDES or (name == "to" and "meta" in map(str, [*args[1:], *kwargs.values()])):
            return function(first.twin, *args[1:], **kwargs)
        if name in _VIEWS or (name == "__getitem__" and _is_basic(args[1])):
            return _view(first.keeper, function(first.twin, *args[1:], **kwargs))
    return _run_on_values(function, _uses(name, first, found), args, kwargs)


def _same(one: _Place, other: _Place) -> bool:
    a, b = ((twin.dtype, twin.shape, twin.stride(), twin.storage_offset()) for twin in (one.twin, other.twin))
    return one.keeper is other.keeper and a == b


def _is_basic(index: Any) -> bool:
    return all(type(part) in (int, slice) for part in (index if isinstance(index, tuple) else (index,)))


def _uses(name: str, first: _Place | None, found: list[_Place]) -> dict[Keeper, Use]:
    uses = {place.keeper: Use.UNKNOWN for place in found}
    if first and name in _OVERWRITES:
        whole = first.twin.is_contiguous() and first.twin.nbytes == first.twin.untyped_storage().nbytes()
        uses[first.keeper] = Use.OVERWRITE if whole and len(found) == 1 else Use.WRITE
    return uses


def _run_on_values(function: Any, uses: dict[Keeper, Use], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("async_op"):
        raise RuntimeError(f"an asynchronous collective cannot run on a packed weight: unset {PACK}")
    with ExitStack() as stack:
        lent = {keeper: stack.enter_context(keeper.lend(use)) for keeper, use in uses.items()}
        keepers = {dense.untyped_storage().data_ptr(): keeper for keeper, dense in lent.items()}
        originals: dict[int, Tensor] = {}

        def values(tensor: Tensor) -> Tensor:
            if tensor not in _places:
                return tensor
            view: Tensor = _places[tensor].within(lent[_places[tensor].keeper])
            originals[id(view)] = tensor
            return view

        def hidden(tensor: Tensor) -> Tensor:
            if id(tensor) in originals:
                return originals[id(tensor)]
            storage = tensor.untyped_storage()
            if (keeper := keepers.get(storage.data_ptr())) is None:
                return tensor
            return _view(keeper, _like(tensor, torch.UntypedStorage(storage.nbytes(), device="meta")))

        args, kwargs = _map(values, (args, kwargs))
        return _map(hidden, function(*args, **kwargs))
