"""A layer of routed experts: whether we take it, what is done to its weights, and its forward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastbackend import experts
from fastbackend.engines.experts.formats import Format
from fastbackend.engines.experts.routing import MAX_CHOSEN, MAX_EXPERTS
from fastbackend.engines.experts.stack import Stack
from fastbackend.engines.support import dtype_objection
from fastbackend.ops.experts import ACTIVATIONS


@dataclass(frozen=True)
class Experts:
    """Sizes are this rank's. Only a 4-bit layer's parameters may be padded beyond them."""

    stored: Format
    count: int
    hidden: int
    inner: int
    chosen: int  # for each token
    dtype: torch.dtype
    activation: str = "silu"
    interleaved: bool = False  # whether rows of gate and up alternate in the checkpoint
    weight_input: bool = False
    group_size: int = -1  # of INT4, where -1 is a whole row
    bias_name: str = "bias"  # after `w13_` and `w2_`

    @property
    def rewrites_weights(self) -> bool:
        """Whether `prepare` must follow every write to the parameters, and must not run twice after one."""
        return self.interleaved or self.stored.read_codes is not None

    def stacks(self, layer: Any) -> tuple[Stack, Stack]:
        stored, count, dtype, group, bias = self.stored, self.count, self.dtype, self.group_size, self.bias_name
        return (
            Stack(layer, "w13", stored, count, 2 * self.inner, self.hidden, dtype, group, self.interleaved, bias),
            Stack(layer, "w2", stored, count, self.hidden, self.inner, dtype, group, False, bias),
        )

    def size_objection(self) -> str | None:
        """What can be told without the parameters."""
        if self.activation not in ACTIVATIONS:
            return f"the activation is {self.activation}"
        if not 1 <= self.count <= MAX_EXPERTS or self.chosen > MAX_CHOSEN:
            return f"a rank must have 1 to {MAX_EXPERTS} experts, and a token at most {MAX_CHOSEN}"
        multiple = {"": 8, "FP8": 16}.get(self.stored.kind, 32)
        if self.inner < 1 or self.hidden % multiple or self.inner % multiple:
            return f"the experts' sizes on this rank are not multiples of {multiple}"
        if self.interleaved and self.stored.kind == "FP8":
            return "FP8 rows of gate and up alternate"
        return dtype_objection(self.dtype)

    def objection(self, layer: Any) -> str | None:
        """For a layer whose parameters exist. No value is read."""
        up, down = self.stacks(layer)
        return self.size_objection() or up.objection() or down.objection()

    def prepare(self, layer: Any) -> None:
        """In place of the engine's processing, once after each load or reload. No tensor moves in a reload."""
        for stack in self.stacks(layer):
            stack.prepare()

    def kind(self, layer: Any) -> str:
        """In the start-up line."""
        packed = any(stack.is_packed for stack in self.stacks(layer))
        return f"{self.stored.kind or ('packed' if packed else '')} experts".strip()

    def run(
        self,
        layer: Any,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        expert_map: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """This rank's share of the sum. `weights` and `ids` may come from any router."""
        (w13, w13_scale, w13_bias), (w2, w2_scale, w2_bias) = (stack.operands() for stack in self.stacks(layer))
        return experts(
            x.contiguous(),
            w13,
            w2,
            weights.float().contiguous(),
            ids.int().contiguous(),
            activation=self.activation,
            w13_scale=w13_scale,
            w2_scale=w2_scale,
            w13_bias=w13_bias,
            w2_bias=w2_bias,
            expert_map=expert_map,
            weight_input=self.weight_input,
            constant_weight=True,
            out=out,
        )
