"""A gated MLP as two launches: the gate and up projections with their activation, then the down projection."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastbackend import Quantized, gated_linear
from fastbackend.engines.fusion.engine import Engine, Projection
from fastbackend.engines.fusion.probe import Probe, Unfit, is_altered, is_inert, parameters_of, same

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
_KINDS = {"silu": "gate/up+SiLU", "gelu_tanh": "gate/up+GELU"}
_UNKNOWN = "the MLP is not one projection, a SiLU or tanh-GELU gate, and another"


@dataclass(frozen=True)
class Mlp:
    module: Any
    first: Projection  # the rows of gate, then those of up
    down: Projection
    activation: str
    parameters: tuple[str, ...] = ()  # of the stock `forward`, after its input
    down_options: tuple[str, ...] = ()  # those that the MLP hands on to `down`

    @property
    def kind(self) -> str:
        return _KINDS[self.activation]

    def objection(self) -> str | None:
        if self.first.objection:
            return self.first.objection
        if self.first.module.bias is not None:
            return "the MLP has a bias"
        return "the MLP's width is not a multiple of 8" if self.first.outputs % 16 else None

    def gate(self, x: Any) -> Tensor | Quantized:
        first, down = self.first, self.down
        if first.takes_e4m3:
            reader = down.operands() if down.takes_e4m3 else None
            return first.operands().gated_linear(first.activations(x), reader, self.activation)
        return gated_linear(
            x.contiguous(), first.weight(), activation=self.activation, constant_weight=True, after_gemm=False
        )

    def install(self) -> None:
        if self.down.objection is None:
            self.down.follow_gemm()
        self.module.fastbackend = self
        self.module.forward = MethodType(_forward, self.module)


def is_mlp(module: nn.Module, engine: Engine) -> bool:
    """Whether it has linear layers and no other weights."""
    weighted = [child for child in module.children() if next(child.parameters(), None) is not None]
    bare = next(module.parameters(recurse=False), None) is None
    return bare and len(weighted) > 1 and all(engine.projection(child) for child in weighted)


def match_mlp(module: nn.Module, engine: Engine) -> Mlp:
    probe = Probe(engine)
    projections = {child: found for child in module.children() if (found := engine.projection(child))}
    if any(is_altered(part) for child in module.children() if child not in projections for part in child.modules()):
        raise Unfit("the activation has a hook")

    def behaviour(child: nn.Module) -> Callable[..., Any] | None:
        if child in projections:
            return partial(probe.product, projections[child])
        if name := engine.activation(child):
            return partial(_gate, name)
        return None if is_inert(child) else _unknown

    _, *names = parameters_of(module)
    known = {name: engine.arguments[name] for name in names if name in engine.arguments}
    options = {name: object() for name in names if name not in known}
    with probe.session(_UNKNOWN):
        probe.open(module, behaviour)
        x = probe.tokens(8)
        result = probe.run(module.forward, x.clone(), **known, **options)
        first, down = (step for step in probe.steps if step.what in projections)
        both, out = (step.result[0] if projections[step.what].returns_pair else step.result for step in (first, down))
        [projected], [gated] = first.args, down.args
        handed = options | {name: value for name, value in known.items() if name in down.kwargs}
        if same(projected, x) and not first.kwargs and down.kwargs == handed and result is out:
            for name in _ACTIVATIONS:
                if same(gated, _gate(name, both)) and not probe.mutated:
                    return Mlp(
                        module, projections[first.what], projections[down.what], name, tuple(names), tuple(handed)
                    )
    raise Unfit(_UNKNOWN)


def _gate(activation: str, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return _ACTIVATIONS[activation](gate) * up


def _unknown(*args: Any, **kwargs: Any) -> None:
    raise Unfit(_UNKNOWN)


def _forward(module: Any, x: Any, *others: Any, **options: Any) -> Tensor:
    mlp: Mlp = module.fastbackend
    if others or options:
        options.update(zip(mlp.parameters, others, strict=False))
        options = {name: options[name] for name in mlp.down_options if options.get(name) is not None}
    return mlp.down.after_kernel(mlp.gate(x), **options)
