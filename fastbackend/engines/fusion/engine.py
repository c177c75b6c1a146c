"""What an adapter tells the fusion about its engine: which modules are the known leaves of a decoder layer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fastbackend import PackedWeight, Quantized
from fastbackend.engines.e4m3 import E4m3Linear
from fastbackend.engines.fusion.norm import Norm
from fastbackend.engines.held import weight_of

if TYPE_CHECKING:
    from fastbackend.engines.fusion.attention import Attention


class Heads(NamedTuple):
    """Of one attention layer, on this rank."""

    query: int
    kv: int
    size: int


@dataclass(frozen=True)
class Rope:
    """Called with positions, q and k, it pairs the halves of the first `size` channels of each head."""

    module: Any
    size: int
    table_name: str = "cos_sin_cache"
    first_row: int = 0  # the table's row for position 0
    position_rows: Tensor | None = None  # as `rope_write_kv` takes it

    def table(self) -> Tensor:
        table: Tensor = getattr(self.module, self.table_name)
        return table[self.first_row :] if self.first_row else table


def mrope_rows(rope: Any) -> Tensor:
    """Which of time, height and width each frequency of mRoPE follows."""
    _, height, width = sections = rope.mrope_section
    if rope.mrope_interleaved:
        rows = [i % 3 if i < 3 * (0, height, width)[i % 3] else 0 for i in range(sum(sections))]
    else:
        rows = [row for row, count in enumerate(sections) for _ in range(count)]
    return torch.tensor(rows, dtype=torch.int32, device=rope.cos_sin_cache.device)


@dataclass(frozen=True)
class Projection:
    """A linear layer. An adapter that has FP8 layers overrides the last three methods."""

    module: Any
    outputs: int  # on this rank
    returns_pair: bool  # the product and a bias that was not added
    # Why `module` is more than our GEMM on its own weight and bias, with at most a sum over ranks after it.
    objection: str | None
    quantizes: bool = False  # whether it rounds its input, whoever runs it

    @property
    def takes_e4m3(self) -> bool:
        return self.quantizes and self.objection is None

    def __call__(self, x: Any, **options: Any) -> Tensor:
        """`x` is anything that the stock layer takes, or a `Quantized` if `takes_e4m3`."""
        if isinstance(x, Quantized):
            return self.multiply(x, **options)
        result: Any = self.module(x, **options)
        return result[0] if self.returns_pair else result  # type: ignore[no-any-return]

    def after_kernel(self, x: Tensor | Quantized, **options: Any) -> Tensor:
        """For an `x` that one of our kernels made, into which no compiler can fuse the rounding."""
        return self(self.operands().quantized(x) if self.takes_e4m3 else x, **options)

    def weight(self) -> Tensor | PackedWeight:
        """For a layer with no objection that takes 16-bit inputs."""
        return weight_of(self.module)

    def follow_gemm(self) -> None:
        """Told that the layer's input comes from our gated GEMM, for its `after_gemm`. Only speed depends on it."""

    def operands(self) -> E4m3Linear:
        """Read from the layer at each call, since reloading replaces its tensors."""
        raise NotImplementedError

    def activations(self, x: Any) -> Tensor | Quantized:
        """What stock code hands to the layer, in a form that `E4m3Linear` takes."""
        raise NotImplementedError

    def multiply(self, x: Quantized, **options: Any) -> Tensor:
        """The whole layer, with its bias and its sum over ranks."""
        raise NotImplementedError


class PlainProjection(Projection):
    def follow_gemm(self) -> None:
        self.module.quant_method.after_gemm = True


class Engine(ABC):
    """A method that describes a module returns None unless it knows exactly what the module's `forward` computes."""

    dtype: torch.dtype
    # Whether a compiler will fuse the engine's own norms with the operations next to them.
    compiled = False
    # Values for the engine's own parameters of a `forward`, by name, such as its description of the batch.
    arguments: Mapping[str, Any] = MappingProxyType({})
    # Attributes that make a module call GPU kernels itself, each with the value that makes it call its children.
    plain_settings: Mapping[str, Any] = MappingProxyType({})

    @abstractmethod
    def norm(self, module: nn.Module) -> Norm | None: ...

    @abstractmethod
    def rope(self, module: nn.Module) -> Rope | None: ...

    @abstractmethod
    def activation(self, module: nn.Module) -> str | None:
        """The name that `gated_linear` has for a module which activates half its input and multiplies by the rest."""

    @abstractmethod
    def projection(self, module: nn.Module) -> Projection | None:
        """For every linear layer, ours or not."""

    @abstractmethod
    def heads(self, module: nn.Module) -> Heads | None:
        """For every module that takes q, k and v and owns a cache, ours or not."""

    def attends(self, module: nn.Module) -> bool:
        """Whether it is an attention module, which usually has a child with `heads`."""
        return any(map(self.heads, module.children()))

    @abstractmethod
    def attention_objection(self, core: nn.Module) -> str | None:
        """Why `attend` cannot take the place of this module, which has `heads`."""

    @abstractmethod
    def attend(
        self, attention: "Attention", qkv: Tensor, positions: Tensor, table: Tensor, arguments: dict[str, Any]
    ) -> Tensor | Quantized:
        """`attention.write`, then attention. `qkv` is [tokens, channels], and so is the result."""

    def adopt(self, attention: "Attention") -> None:  # noqa: B027
        """Called once for each attention module that is fused."""

    def inner_mlps(self, module: nn.Module) -> list[nn.Module]:
        """What may be MLPs further inside this child of a layer, such as shared experts."""
        return []

    def rotates_inside(self, core: nn.Module, rope: Rope) -> bool:
        """Whether the core applies this RoPE to q and k itself, when it is given the positions."""
        return False

    def core_options(self, module: nn.Module) -> dict[str, Any]:
        """What an attention module must hand to its core by keyword, as `attend` then does."""
        return {}

    def norms_objection(self) -> str | None:
        """Why the norms of the residual stream must stay the engine's."""
        return None

    def readers(self, layer: nn.Module) -> dict[nn.Module, nn.Module]:
        """For a layer that cannot be traced: each norm whose output goes to one child of it and nowhere else."""
        return {}
