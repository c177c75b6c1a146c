"""Cuts a decoder layer down to eight launches, by replacing the `forward` of its modules. Imports no engine.

An adapter says which modules are norms, rotations, activations, linear layers and attention layers (`Engine`). What
the modules above those do is found by running them. Modules, parameters and their names stay the engine's, so
loading, reloading and sharding are untouched.
"""

from collections.abc import Iterator

from torch import nn

from fastbackend.engines.fusion.attention import Attention, core_of, match_attention, share_table
from fastbackend.engines.fusion.engine import Engine, Heads, PlainProjection, Projection, Rope
from fastbackend.engines.fusion.flow import Flow, shared_rotaries, trace
from fastbackend.engines.fusion.mlp import Mlp, is_mlp, match_mlp
from fastbackend.engines.fusion.norm import Norm
from fastbackend.engines.fusion.probe import Unfit, tensors_in
from fastbackend.engines.fusion.stream import Stream
from fastbackend.engines.report import Report

__all__ = ["Attention", "Engine", "Heads", "Mlp", "Norm", "PlainProjection", "Projection", "Rope", "fuse"]


def fuse(modules: list[nn.Module], engine: Engine, report: Report) -> None:
    stacks = list(_stacks(modules, engine))
    if not stacks:
        report.decide("fusion", "no decoder layers")
    for stack, layers in stacks:
        # Everything is decided on the stock model, and only then changed.
        flow = trace(stack, layers, engine)
        attentions, rotaries = _match_attentions(layers, flow, engine)
        mlps = list(_match_mlps(layers, engine))
        parts = [("RoPE+KV write", part) for part in attentions.values()] + mlps
        fused = [part for _, part in parts if not isinstance(part, str)]
        stream = Stream(stack, layers, flow, engine, {part.module: part.first for part in fused})

        for rotary in rotaries:
            share_table(rotary)
        for part in fused:
            part.install()
        stream.install(report)
        for kind, verdict in parts:
            report.decide(kind, verdict if isinstance(verdict, str) else None)
        stream.count_quantizing(report)


def _stacks(modules: list[nn.Module], engine: Engine) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
    """Each module that holds a list of layers with attention in it, and those of the layers that are on this rank."""
    seen: set[nn.Module] = set()
    for stack in modules:
        for child in stack.children():
            layers = (
                [m for m in child if m not in seen and any(m.children())] if isinstance(child, nn.ModuleList) else []
            )
            if any(engine.attends(part) for layer in layers for part in layer.modules()):
                seen.update(part for layer in layers for part in layer.modules())
                yield stack, layers


def _match_attentions(
    layers: list[nn.Module], flow: Flow, engine: Engine
) -> tuple[dict[nn.Module, Attention | str], list[nn.Module]]:
    """A description or an objection for each attention module, and the rotary modules that must make our table."""
    shared, verdicts = shared_rotaries(flow), dict[nn.Module, Attention | str]()
    for module in (child for layer in layers for child in layer.children()):
        if (core := core_of(module, engine)) is not None:
            try:
                verdicts[module] = match_attention(
                    module, core, engine, shared[module][1] if module in shared else None
                )
            except Unfit as unfit:
                verdicts[module] = str(unfit)
        elif engine.attends(module):
            verdicts[module] = "the attention layer is outside the module"

    takers = {module for module, found in verdicts.items() if isinstance(found, Attention) and found.rope is None}
    rotaries = []
    for rotary in {shared[module][0] for module in takers}:
        readers = {
            step.what for call in flow.calls(rotary) for x in tensors_in(call.result) for step in flow.readers(x)
        }
        if readers <= takers:
            rotaries.append(rotary)
        else:
            verdicts |= dict.fromkeys(readers & takers, "stock code reads the same cosines and sines")
    return verdicts, rotaries


def _match_mlps(layers: list[nn.Module], engine: Engine) -> Iterator[tuple[str, Mlp | str]]:
    children = [child for layer in layers for child in layer.children()]
    for module in (part for child in children for part in (child, *engine.inner_mlps(child))):
        if not engine.attends(module) and is_mlp(module, engine):
            try:
                mlp = match_mlp(module, engine)
            except Unfit as unfit:
                yield "gate/up", str(unfit)
            else:
                yield mlp.kind, mlp.objection() or mlp
