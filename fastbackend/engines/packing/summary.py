"""What the start-up line says about packing."""

from collections import Counter
from typing import Any

from torch import nn

from fastbackend.engines.held import is_packed, packed_weight
from fastbackend.engines.packing.rules import Rules
from fastbackend.engines.parts import PACK, packs_weights
from fastbackend.engines.report import Report

_PACKED_SHARE = 0.77


def note_packing(model: nn.Module, methods: tuple[type, ...], rules: Rules, report: Report) -> None:
    """`methods` are ours for 16-bit weights."""
    # A LoRA wrapper may answer for its layer's attributes.
    layers: list[Any] = [module for module in model.modules() if type(vars(module).get("quant_method")) in methods]
    found = rules.objections(model)
    objections = {layer: rules.objection(layer) or found.get(layer) for layer in layers if not is_packed(layer)}
    fitting = [layer for layer, objection in objections.items() if objection is None]
    if not packs_weights():
        if (saving := _bytes(fitting) * (1 - _PACKED_SHARE)) >= 2**20:
            report.note(f"{PACK}=1 would save about {_size(saving)} of weights")
        return
    parts = []
    if packed := list(filter(is_packed, layers)):
        after = sum(packed_weight(layer).nbytes for layer in packed)
        parts.append(f"packed x{len(packed)}, from {_size(_bytes(packed))} to {_size(after)}")
    # `fastbackend doctor` builds a model without its values.
    if unloaded := [layer for layer in fitting if layer.weight.is_meta]:
        before = _bytes(unloaded)
        parts.append(f"to be packed x{len(unloaded)}, from {_size(before)} to about {_size(before * _PACKED_SHARE)}")
    plain = Counter(
        objection or getattr(layer, "plain_because", "this load format is not packed")
        for layer, objection in objections.items()
        if layer not in unloaded
    )
    parts += [f"plain x{count} ({objection})" for objection, count in plain.items()]
    report.note(f"Weights: {'; '.join(parts) or 'none to pack'}")


def _bytes(layers: list[Any]) -> int:
    return sum(layer.weight.nbytes for layer in layers)


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
