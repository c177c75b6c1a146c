"""Traces a stack of decoder layers, to learn who reads what each norm, attention module and MLP returns."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from fastbackend.engines.fusion.attention import UNUSED
from fastbackend.engines.fusion.engine import Engine
from fastbackend.engines.fusion.probe import (
    TOKENS,
    Probe,
    Step,
    Unfit,
    is_altered,
    is_hooked,
    is_inert,
    parameters_of,
    tensors_in,
)

# A step that stands for a reader that the trace cannot follow, such as a hook or the stack's caller.
SEEN = "seen"
_UNTRACED = "the layer cannot be traced"


class Flow:
    def __init__(self, steps: list[Step], layers: list[nn.Module]) -> None:
        called = set(layers)
        self.layer_calls = {step.what: step for step in steps if step.what in called}
        # Dropout returns its very input. It is still a reader.
        self.steps = [step for step in steps if step.what not in called]
        self._readers: dict[int, list[Step]] = defaultdict(list)
        self._sources: dict[int, Step] = {}
        self._calls: dict[Any, list[Step]] = defaultdict(list)
        for step in self.steps:
            self._calls[step.what].append(step)
            for tensor in tensors_in((step.args, step.kwargs)):
                self._readers[id(tensor)].append(step)
            for tensor in tensors_in(step.result):
                self._sources.setdefault(id(tensor), step)

    def calls(self, module: nn.Module) -> list[Step]:
        return self._calls[module]

    def readers(self, tensor: Tensor) -> list[Step]:
        return self._readers[id(tensor)]

    def source(self, tensor: Any) -> Step | None:
        return self._sources.get(id(tensor))


def trace(stack: nn.Module, layers: list[nn.Module], engine: Engine) -> Flow:
    """The whole stack if its `forward` can be run, or else one layer after another. Empty if those cannot either."""
    for run in _Tracer.whole, _Tracer.by_layer:
        tracer = _Tracer(stack, layers, engine)
        with suppress(Unfit), tracer.probe.session(_UNTRACED):
            run(tracer)
            return Flow(tracer.probe.steps, layers)
    return Flow([], layers)


def norms_in(module: nn.Module, engine: Engine) -> list[Any]:
    return [norm for child in module.children() if (norm := engine.norm(child))]


class _Tracer:
    def __init__(self, stack: nn.Module, layers: list[nn.Module], engine: Engine) -> None:
        self.stack, self.layers, self.engine, self.probe = stack, layers, engine, Probe(engine)
        self.width = max((norm.size for norm in norms_in(layers[0], engine)), default=8)

    def whole(self) -> None:
        names = parameters_of(self.stack)
        batch = () if "positions" in names else (1,)
        x, positions = self._new(*batch, TOKENS, self.width), torch.arange(TOKENS)
        received = {"hidden_states": x, "residual": x.clone()}
        known = UNUSED | dict(input_ids=None, inputs_embeds=x, input_embeds=x, intermediate_tensors=received)
        known |= dict(positions=positions, position_ids=positions[None]) | dict(self.engine.arguments)
        self.probe.open(self.stack, self._behaviour)
        # An argument that we do not know, such as an image's features, could switch on code between the layers.
        self.probe.note(SEEN, self.probe.run(self.stack.forward, **{name: known[name] for name in names}))

    def by_layer(self) -> None:
        probe, final = self.probe, norms_in(self.stack, self.engine)
        batch = () if "positions" in parameters_of(self.layers[0]) else (1,)
        x: Any = self._new(*batch, TOKENS, self.width)
        residual = None
        for layer in self.layers:
            known = UNUSED | dict(hidden_states=x, residual=residual, positions=torch.arange(TOKENS))
            known |= dict(self.engine.arguments)
            # Options are given, so that the code they switch on runs. One column broadcasts against anything.
            arguments = {
                name: known[name]
                if name in known
                else self._new(TOKENS, self.width if p.default is Parameter.empty else 1)
                for name, p in parameters_of(layer).items()
            }
            result = self._layer(layer, **arguments)
            probe.note(SEEN, result)
            x, residual = (*tensors_in(result), None)[:2]
        for norm in final:
            args = (x,) if residual is None else (x, residual)
            probe.steps.append(Step(norm.module, args, {}, self._norm(*args), None))

    def _new(self, *shape: int) -> Tensor:
        return torch.ones(shape, dtype=self.engine.dtype)

    def _behaviour(self, child: nn.Module) -> Callable[..., Any] | None:
        if child in self.layers:
            return partial(self._layer, child)
        if isinstance(child, nn.ModuleList) or (is_inert(child) and not is_hooked(child) and not any(child.children())):
            return None
        return partial(self._leaf, child)

    def _layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        probe = self.probe
        probe.open(layer, self._behaviour)
        probe.layer = layer
        result = probe.run(layer.forward, *args, **kwargs)
        probe.layer = None
        if is_hooked(layer):
            probe.note(SEEN, args[:1], kwargs.get("hidden_states"), args[1:], result)
        return result

    def _leaf(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        x = kwargs["hidden_states"] if "hidden_states" in kwargs else args[0]
        result: Any
        if self.engine.norm(module):
            result = self._norm(*args, **kwargs)
        elif projection := self.engine.projection(module):
            result = self.probe.product(projection, x)
        elif self.probe.layer is None and _is_rotary(module):
            result = self._rotary(module, *args, **kwargs)
        else:
            # Transformers' attention modules also return their probabilities.
            pair = "position_embeddings" in kwargs and "positions" not in kwargs
            result = (x.clone(), None) if pair else x.clone()
        if is_hooked(module):
            self.probe.note(SEEN, x, result)
        return result

    def _norm(self, x: Tensor, residual: Tensor | None = None, *others: Any, **options: Any) -> Any:
        return x.clone() if residual is None else (x.clone(), x.clone())

    def _rotary(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A copy with random frequencies shows how the module lays out its cosines and sines."""
        twin = deepcopy(module).to_empty(device="cpu")
        for buffer in twin.buffers():
            buffer.copy_(self.probe.random(*buffer.shape))
        return twin(*args, **kwargs)


def _is_rotary(module: nn.Module) -> bool:
    bare = next(module.parameters(), None) is None and next(module.children(), None) is None
    return bare and "position_ids" in parameters_of(module) and not is_altered(module)


def shared_rotaries(flow: Flow) -> dict[nn.Module, tuple[nn.Module, int]]:
    """Each module that is given `position_embeddings` with equal halves: who made them, and their width."""
    found = {}
    for step in flow.steps:
        pair: Any = step.kwargs.get("position_embeddings")
        source = flow.source(pair[0]) if isinstance(pair, tuple) and len(pair) == 2 else None
        if not (source and source.result is pair and isinstance(source.what, nn.Module) and _is_rotary(source.what)):
            continue
        if all(part.shape[:-1] == (1, TOKENS) and torch.equal(*part.chunk(2, dim=-1)) for part in pair):
            found[step.what] = source.what, pair[0].shape[-1]
    return found
