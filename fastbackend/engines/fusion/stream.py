"""Decides which norms of a stack's residual stream we take, and what each does for its neighbours."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fastbackend.engines.fusion.engine import Engine, Projection
from fastbackend.engines.fusion.flow import Flow, norms_in
from fastbackend.engines.fusion.layer import Branch, Layer, match_layer
from fastbackend.engines.fusion.norm import Norm
from fastbackend.engines.fusion.probe import Step, hook_tables, is_hooked, tensors_in
from fastbackend.engines.report import Report

_LAUNCH_NOTHING = ("view", "reshape", "flatten", "unflatten", "contiguous", "dropout", "__getitem__")
_NEIGHBOURS = "the compiler fuses them with the operations next to them"


class Stream:
    def __init__(
        self, stack: nn.Module, layers: list[nn.Module], flow: Flow, engine: Engine, fused: dict[nn.Module, Projection]
    ) -> None:
        """`fused` has the first projection of each attention module and MLP that is fused."""
        self.flow, self.engine, self.fused = flow, engine, fused
        width = max((norm.size for norm in norms_in(layers[0], engine)), default=0)
        norms = (norm for owner in (*layers, stack) for norm in norms_in(owner, engine))
        self.norms: dict[nn.Module, Norm] = {norm.module: norm for norm in norms if norm.size == width}
        self.readers = {module: reader for module in self.norms if (reader := self._only_reader(module)) is not None}
        for layer in layers:
            self.readers |= engine.readers(layer)
        self.objections = {module: self._objection(norm) for module, norm in self.norms.items()}

        usable = {m: norm for m, norm in self.norms.items() if not self.objections[m] and not is_hooked(m)}
        self.branches = {layer: found for layer in layers if (found := match_layer(layer, flow, usable))}
        self.inside = {norm for pair in self.branches.values() for b in pair for norm in (b.before, b.after) if norm}
        if engine.compiled:
            self._leave_crowded_norms()

    def install(self, report: Report) -> None:
        for module, norm in self.norms.items():
            if report.decide("add+RMSNorm", self.objections[module]):
                replace(norm, reader=self._e4m3_reader(module), deferred=self._defers(module)).install()
        for layer, (attention, mlp) in self.branches.items():
            fused = attention.module in self.fused, mlp.module in self.fused
            heir = self._heir(layer, mlp)
            hooks = () if heir is None else (*hook_tables(layer), *hook_tables(heir))
            Layer(layer, attention, mlp, fused, heir is not None, hooks).install()

    def count_quantizing(self, report: Report) -> None:
        for module in self.norms:
            if not self.objections[module] and self._e4m3_reader(module):
                report.decide("RMSNorm+quantize", None)

    def _reading(self, module: nn.Module) -> list[Step]:
        return [step for call in self.flow.calls(module) for step in self.flow.readers(next(tensors_in(call.result)))]

    def _only_reader(self, module: nn.Module) -> nn.Module | None:
        steps = self._reading(module)
        if len(steps) != 1 or len(self.flow.calls(module)) != 1 or not isinstance(steps[0].what, nn.Module):
            return None
        [step], [call] = steps, self.flow.calls(module)
        x = step.kwargs["hidden_states"] if "hidden_states" in step.kwargs else step.args[0]
        # A second norm can do the first one's work only before an add.
        adds = isinstance(step.result, tuple) and not isinstance(call.result, tuple)
        return step.what if x is next(tensors_in(call.result)) and (adds or step.what not in self.norms) else None

    def _e4m3_reader(self, module: nn.Module) -> Projection | None:
        first = self.fused.get(self.readers.get(module))  # type: ignore[arg-type]
        return first if first is not None and first.takes_e4m3 else None

    def _objection(self, norm: Norm) -> str | None:
        if objection := self.engine.norms_objection() or norm.objection(self.engine.dtype):
            return objection
        if "forward" in vars(norm.module):
            return "another plugin has replaced the norm's forward"
        if not self.engine.compiled:
            return None
        if not self.flow.calls(norm.module):
            return "the layer cannot be traced"
        readers = [step.what for step in self._reading(norm.module) if isinstance(step.what, nn.Module)]
        projections = (self.engine.projection(part) for reader in readers for part in reader.modules())
        if not self._e4m3_reader(norm.module) and any(p is not None and p.quantizes for p in projections):
            return "the compiler fuses them with the quantization after them"
        return None

    def _merges(self, first: Any, second: Any) -> bool:
        pair = self.readers.get(first) is second and second in self.norms
        return pair and self.norms[first].shares_launch_with(self.norms[second])

    def _defers(self, module: nn.Module) -> bool:
        reader = self.readers.get(module)
        return reader is not None and self._merges(module, reader) and not self.objections[reader]

    def _leave_crowded_norms(self) -> None:
        """Our launch would split in two or three what the compiler makes one kernel of."""
        chains = []
        for module in self.norms.keys() - self.inside:
            sources = [self.flow.source(x) for call in self.flow.calls(module) for x in tensors_in(call.args)]
            readers = self._reading(module)
            followers = [step.what for step in readers if step.what in self.norms]
            chains += [(module, follower) for follower in followers]
            if any(map(self._computes, sources + readers)) or not all(self._merges(module, f) for f in followers):
                self.objections[module] = self.objections[module] or _NEIGHBOURS
        for chain in chains:
            if any(self.objections[module] for module in chain):
                for module in set(chain) - self.inside:
                    self.objections[module] = self.objections[module] or _NEIGHBOURS

    def _computes(self, step: Step | None) -> bool:
        """Whether it is arithmetic in a layer that keeps its stock `forward`."""
        if step is None or step.layer is None or step.layer in self.branches:
            return False
        return isinstance(step.what, str) and isinstance(step.result, Tensor) and step.what not in _LAUNCH_NOTHING

    def _heir(self, layer: nn.Module, mlp: Branch) -> nn.Module | None:
        """The next layer or the final norm, if it alone reads this layer's output and can do its last add."""
        result = self.flow.layer_calls[layer].result
        if not (readers := self.flow.readers(result)):
            return None
        first, *others = readers
        if first.what not in self.norms or self.objections[first.what]:
            return None
        if first.layer in self.branches:  # Its first add reads the stream too.
            alone = all(step.layer is first.layer for step in others)
        else:
            alone = not others and len(first.args) == 1 and first.layer is None and not self._defers(first.what)
        alike = mlp.after is None or self.norms[mlp.after].shares_launch_with(self.norms[first.what])
        return (first.layer or first.what) if alone and alike else None
