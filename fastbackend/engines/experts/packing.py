"""Keeps bf16 experts packed, for `FASTBACKEND_PACK=1`, behind the same stand-ins as linear layers."""

import logging
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fastbackend.engines.experts.layer import Experts
from fastbackend.engines.packing.matrix import Bench, Matrix
from fastbackend.engines.packing.stand_in import stand_ins


class Packer:
    """For the layers of one engine. Only the layer that is being loaded is dense."""

    def __init__(self, logger: logging.Logger) -> None:
        self._bench, self._logger = Bench(), logger
        self._loading = WeakKeyDictionary[nn.Module, list[Matrix]]()

    def keep(self, layer: Any, experts: Experts) -> None:
        """As soon as the layer's parameters exist. Other weights than bf16 stay as they are."""
        weights = [stack.given(experts.stored.weight) for stack in experts.stacks(layer)]
        if all(weight.dtype == torch.bfloat16 and not weight.is_meta for weight in weights):
            self._loading[layer] = [Matrix(weight, self._bench, self._logger) for weight in weights]

    def seal(self, layer: Any, experts: Experts, name: str) -> None:
        """After `Experts.prepare`. Only the first call for a layer does anything: a reload packs as it writes."""
        for stack, matrix in zip(experts.stacks(layer), self._loading.pop(layer, ()), strict=False):
            holders = stand_ins(matrix)
            alone = len(holders) == 1 and holders[0] is stack.given(experts.stored.weight)
            if alone and (packed := matrix.seal(f"{name}.{stack.name}_weight")) is not None:
                stack.hold_behind_weight(packed)
            elif holders:
                matrix.stay_plain()
            self._bench.clear()
