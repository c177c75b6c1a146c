"""A layer that adds to the residual stream itself, as Transformers' do, with each add moved into the next norm."""

from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastbackend.engines.fusion.flow import Flow
from fastbackend.engines.fusion.norm import Norm, Pending, shaped
from fastbackend.engines.fusion.probe import Step, tensors_in


class Branch(NamedTuple):
    """`x + after(module(before(x)))`, where `after` may be absent."""

    before: Any
    module: Any
    after: Any


@dataclass(frozen=True)
class Layer:
    module: Any
    attention: Branch
    mlp: Branch
    fused: tuple[bool, bool]  # which of the two take hidden states with no batch dimension
    hands_on: bool  # whether the next norm does the last add
    hooks: tuple[dict[int, Any], ...]  # of this layer and the next module, which must be shown a plain tensor

    def install(self) -> None:
        self.module.fastbackend = self
        self.module.forward = MethodType(_forward, self.module)


def match_layer(layer: nn.Module, flow: Flow, norms: dict[nn.Module, Norm]) -> tuple[Branch, Branch] | None:
    """Its two branches, if it has exactly these steps and every norm is one of `norms`."""
    call = flow.layer_calls.get(layer)
    if call is None or len(call.args) != 1 or call.args[0].shape[:-2] != (1,):
        return None
    steps = [s for s in flow.steps if s.layer is layer and not (s.what == "dropout" and s.result is s.args[0])]
    stream, branches = call.args[0], []
    for arguments in call.kwargs, None:
        length = 4 if len(steps) > 2 and steps[2].what in norms else 3
        if len(steps) < length:
            return None
        (before, middle, *after, add), steps = steps[:length], steps[length:]
        if before.what not in norms or not _takes(before, stream) or not isinstance(middle.what, nn.Module):
            return None
        if arguments is None:
            passed = _takes(middle, before.result) and isinstance(middle.result, Tensor)
        else:
            passed = _is_given(middle, arguments | {"hidden_states": before.result})
        x = next(tensors_in(middle.result))
        if not passed or not all(_takes(step, x) for step in after):
            return None
        x = after[0].result if after else x
        if add.what not in ("add", "__add__") or not (_takes(add, stream, x) or _takes(add, x, stream)):
            return None
        stream = add.result
        branches.append(Branch(before.what, middle.what, after[0].what if after else None))
    attention, mlp = branches
    if attention.after and not norms[attention.after].shares_launch_with(norms[mlp.before]):
        return None
    return (attention, mlp) if not steps and stream is call.result else None


def _takes(step: Step, *args: Tensor) -> bool:
    return not step.kwargs and list(map(id, step.args)) == list(map(id, args))


def _is_given(step: Step, kwargs: dict[str, Any]) -> bool:
    same = step.kwargs.keys() == kwargs.keys() and all(step.kwargs[name] is kwargs[name] for name in kwargs)
    return same and not step.args and isinstance(step.result, tuple)


def _forward(module: Any, hidden_states: Any, **arguments: Any) -> Any:
    layer: Layer = module.fastbackend
    attention, mlp = layer.attention, layer.mlp
    x, weight, residual = hidden_states if isinstance(hidden_states, Pending) else (hidden_states[0], None, None)
    width = x.shape[-1]

    x, residual = attention.before.fastbackend.run(x, residual, weight)
    if layer.fused[0]:
        x = attention.module(hidden_states=x, **arguments)[0]
    else:
        x = attention.module(hidden_states=shaped(x, 1, -1, width), **arguments)[0][0]

    x, residual = mlp.before.fastbackend.run(x, residual, _weight(attention.after))
    x = mlp.module(x) if layer.fused[1] else mlp.module(shaped(x, 1, -1, width))[0]

    if layer.hands_on and not any(layer.hooks):
        return Pending(x, _weight(mlp.after), residual)
    return (residual + (x if mlp.after is None else mlp.after.fastbackend.run(x)[0])).unsqueeze(0)


def _weight(norm: Any) -> Tensor | None:
    return None if norm is None else norm.weight.data
