"""Which layers of an engine may be packed."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastbackend.engines.modules import weight_objection

TIED = "tied to another layer"


@dataclass(frozen=True)
class Rules:
    engine_objection: str | None
    head_objection: str | None
    sharded: tuple[type[nn.Module], ...]  # the linear layers that tensor parallelism splits
    embedding: type[nn.Module]
    head: type[nn.Module]
    read_directly: tuple[str, ...] = ()  # names of modules whose weights the engine's models use themselves

    def objection(self, layer: Any) -> str | None:
        """This much is known as soon as the layer has a weight."""
        if objection := self.engine_objection or weight_objection(layer):
            return objection
        if layer.weight.dtype != torch.bfloat16:
            return "only bf16 can be packed"
        if isinstance(layer, self.head):
            return self.head_objection
        if isinstance(layer, self.embedding | nn.Embedding):
            return TIED
        if any(type(layer).forward is kind.forward for kind in self.sharded):
            return None
        return "a router or the like, whose weight the model may read directly"

    def objections(self, model: nn.Module) -> dict[nn.Module, str]:
        """Those that only the whole model shows."""
        # A LoRA wrapper may list its layer's weight as its own.
        modules = {module: name for name, module in model.named_modules() if not hasattr(module, "base_layer")}
        owners = Counter(id(tensor) for module in modules for tensor in module.parameters(recurse=False))
        read = [module for module, name in modules.items() if set(name.split(".")).intersection(self.read_directly)]
        tied = [module for module in modules if any(owners[id(x)] > 1 for x in module.parameters(recurse=False))]
        return dict.fromkeys(read, "the model reads it directly") | dict.fromkeys(tied, TIED)
