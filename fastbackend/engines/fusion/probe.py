"""Runs a stock `forward` on a few CPU tokens, with stand-ins for the module's children, and records what it does.

Nothing here reads a loaded weight, touches the GPU or a process group, compiles, or draws from the global generator.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import Parameter, signature
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastbackend.engines.fusion.engine import Engine, Projection
from fastbackend.engines.hooks import replaced

logger = logging.getLogger("fastbackend.fusion")

# Some models scale q only past thousands of positions.
POSITIONS = 0, 1, 77, 40_000, 3_000_000
TOKENS = len(POSITIONS)
# Each token has a size of its own: a norm's epsilon shows in the smallest, and a clamp in the largest.
_SIZES = 1e-3, 1.0, 3.0, 30.0, 1e4
_SETTINGS = (bool, int, float, str, type(None), torch.dtype)


class Unfit(Exception):
    """The reason to leave a module to stock code."""


class Step(NamedTuple):
    what: Any  # a module, or the name of a torch function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    layer: nn.Module | None


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif isinstance(getattr(value, "tensors", None), Mapping):  # what one stage of a pipeline hands to the next
        yield from tensors_in(value.tensors)


def parameters_of(module: nn.Module) -> dict[str, Parameter]:
    """The named parameters of its `forward`."""
    variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    return {name: p for name, p in signature(module.forward).parameters.items() if p.kind not in variadic}


def hook_tables(module: nn.Module) -> Iterator[Any]:
    """The dicts that hold its hooks, now and later. A handle is the only public way to them."""
    for register in module.register_forward_pre_hook, module.register_forward_hook:
        with register(lambda *_: None) as handle:
            table = handle.hooks_dict_ref()
        yield table


def is_hooked(module: nn.Module) -> bool:
    return any(hook_tables(module))


def is_altered(module: nn.Module) -> bool:
    """Whether calling it does anything but run its class's `forward`."""
    return "forward" in vars(module) or is_hooked(module)


def is_inert(module: nn.Module) -> bool:
    """Whether it holds no tensor, and is safe to run on the CPU: an engine's own leaves may launch kernels."""
    if next(chain(module.parameters(), module.buffers()), None) is not None:
        return False
    portable = type(module).__module__.startswith(("torch.nn.", "transformers."))
    return portable or isinstance(module, nn.Identity) or next(module.children(), None) is not None


def same(got: Any, expected: Tensor) -> bool:
    """Whether two [tokens, ...] tensors are equal but for their shapes and fp32's rounding."""
    if not isinstance(got, Tensor) or got.numel() != expected.numel():
        return False
    got, expected = got.reshape(TOKENS, -1), expected.reshape(TOKENS, -1)
    return bool(((got - expected).abs().amax(1) <= 1e-5 * expected.abs().amax(1)).all())


class _StandIn(nn.Module):
    """Has a module's class and plain settings, but none of its tensors, children or methods."""

    def __init__(self, original: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(forward=run, stands_for=original)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(vars(self).get("stands_for", self))

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self)["stands_for"], name)
        if all(isinstance(item, _SETTINGS) for item in (value if isinstance(value, (list, tuple)) else [value])):
            return value
        raise AttributeError(f"a stand-in has no {name}")


class Probe(TorchFunctionMode):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine
        self.steps: list[Step] = []
        self.layer: nn.Module | None = None  # the decoder layer that is running
        self._generator = torch.Generator().manual_seed(0)
        self._undo = ExitStack()
        self._own: set[int] = set()
        self._watching = False
        self._returned: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def session(self, failure: str) -> Iterator[None]:
        """Whatever goes wrong inside becomes `Unfit(failure)`, and every module is put back as it was."""
        try:
            with self._undo, torch.no_grad(), torch.device("cpu"), self:
                yield
        except Unfit:
            raise
        except Exception as error:
            logger.debug("%s", failure, exc_info=True)
            raise Unfit(failure) from error

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_watching", True):
            return forward(*args, **kwargs)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def tokens(self, width: int) -> Tensor:
        return self.random(TOKENS, width) * torch.tensor(_SIZES, dtype=torch.float32)[:, None]

    def open(self, module: nn.Module, behaviour: Callable[[nn.Module], Callable[..., Any] | None]) -> None:
        """Get ready to run `module`. A child for which `behaviour` has no function will itself be run."""
        self._own.update(map(id, chain(module.parameters(recurse=False), module.buffers(recurse=False))))
        for name, value in self.engine.plain_settings.items():
            if name in vars(module):
                self._undo.enter_context(replaced(module, name, value))
        for name, child in list(module.named_modules(remove_duplicate=False)):
            if name and "." not in name:
                if (function := behaviour(child)) is None:
                    self.open(child, behaviour)
                else:
                    self._undo.callback(setattr, module, name, child)
                    setattr(module, name, _StandIn(child, partial(self._call, child, function)))

    def product(self, projection: Projection, x: Tensor, **options: Any) -> Any:
        """What a linear layer's stand-in returns."""
        result = self.tokens(projection.outputs).to(x.dtype).view(*x.shape[:-1], -1)
        return (result, None) if projection.returns_pair else result

    def note(self, what: Any, *args: Any) -> None:
        self.steps.append(Step(what, args, {}, None, self.layer))

    def calls(self, module: nn.Module) -> list[Step]:
        return [step for step in self.steps if step.what is module]

    @property
    def mutated(self) -> bool:
        """Whether the module changed in place something that a stand-in returned."""
        return not all(torch.equal(*pair) for pair in self._returned)

    def _call(self, module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_watching", False):
            result = function(*args, **kwargs)
            self._returned += [(tensor, tensor.clone()) for tensor in tensors_in(result)]
        self.steps.append(Step(module, args, kwargs, result, self.layer))
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._watching:
            return func(*args, **kwargs)
        args = tuple(self._like(arg) if id(arg) in self._own else arg for arg in args)
        home = getattr(func, "__module__", None) or ""
        foreign = home.startswith(("torch._ops", "torch.distributed")) and not home.endswith(".aten")
        if foreign or not all(tensor.is_cpu for tensor in tensors_in((args, kwargs))):
            raise RuntimeError(f"{func} is a kernel of the engine's, a collective, or reads a tensor on the GPU")
        result = func(*args, **kwargs)
        self.steps.append(Step(getattr(func, "__name__", ""), args, kwargs, result, self.layer))
        return result

    def _like(self, weight: Tensor) -> Tensor:
        """A gain that is one today may be anything after a reload."""
        return self.random(*weight.shape).to(weight.dtype)
