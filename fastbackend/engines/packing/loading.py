"""Runs an engine's loader so that it leaves packed weights."""

import gc
import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fastbackend.engines.held import hold_behind_weight
from fastbackend.engines.hooks import replaced
from fastbackend.engines.packing.matrix import Bench, Matrix
from fastbackend.engines.packing.rules import Rules
from fastbackend.engines.packing.stand_in import is_stand_in, stand_ins
from fastbackend.engines.parts import PACK


def load_packed(
    load: Callable[[], nn.Module],
    methods: Iterable[type[Any]],
    rules: Rules,
    linear_objection: Callable[[nn.Module, Any], str | None],
    logger: logging.Logger,
) -> nn.Module:
    """`methods` are the classes that make unquantized weights. `linear_objection` is about a model's layer."""
    bench, made = Bench(), WeakKeyDictionary[nn.Module, Matrix]()

    def creating(kind: type[Any]) -> Callable[..., None]:
        stock_create = kind.create_weights

        @wraps(stock_create)
        def create_weights(method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
            stock_create(method, layer, *args, **kwargs)
            if type(method) is kind and not rules.objection(layer) and not layer.weight.is_meta:
                made[layer] = Matrix(layer.weight, bench, logger)

        return create_weights

    with ExitStack() as stack:
        for kind in methods:
            stack.enter_context(replaced(kind, "create_weights", creating(kind)))
        model = load()
    names, objections = {module: name for name, module in model.named_modules()}, rules.objections(model)
    if not set(made) <= set(names):
        gc.collect()  # A layer that the model has replaced needs no memory.
    for layer, matrix in list(made.items()):
        objection = objections.get(layer) or linear_objection(model, layer) if layer in names else "not in the model"
        _finish(layer, matrix, f"{names.get(layer)}.weight", objection)
    bench.clear()
    _refuse_blanks(model, made.values())
    return model


def _refuse_blanks(model: nn.Module, matrices: Iterable[Matrix]) -> None:
    """`other.data = weight.data` takes a stand-in's own memory, and torch does not tell it so."""
    blanks = {matrix.blank.data_ptr() for matrix in matrices}
    for name, tensor in *model.named_parameters(), *model.named_buffers():
        if not is_stand_in(tensor) and _repeats_one_value(tensor) and tensor.data_ptr() in blanks:
            raise RuntimeError(f"the model has given {name} the memory of a weight that is packed: unset {PACK}")


def _repeats_one_value(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and set(tensor.stride()) == {0}


def _finish(layer: Any, matrix: Matrix, name: str, objection: str | None) -> None:
    holders = stand_ins(matrix)
    if not objection and not (len(holders) == 1 and holders[0] is layer.weight):
        objection = "the model or its loader holds on to its memory"
    if not objection and (packed := matrix.seal(name)) is not None:
        hold_behind_weight(layer, packed)
        return
    layer.plain_because = objection or "it packs badly"
    if holders:
        matrix.stay_plain()
