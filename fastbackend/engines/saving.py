"""Stops an engine from saving its state while that holds weights which only our kernels can read."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import nn

from fastbackend.engines.parts import DISABLE


def note_rearranged(layer: Any, part: str) -> None:
    """The layer's parameters are no longer what stock code would expect under their names."""
    layer.rearranged_by = part


def refusal(modules: Iterable[nn.Module]) -> Callable[..., NoReturn] | None:
    """What must run in place of saving, or None if these modules can be saved."""
    parts = sorted({vars(module)["rearranged_by"] for module in modules if "rearranged_by" in vars(module)})

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "fastbackend has rearranged this model's weights, so a saved state could not be loaded: "
            f"to save one, start with {DISABLE}={','.join(parts)}"
        )

    return refuse if parts else None


def guard_state_dict(model: nn.Module) -> None:
    if refuse := refusal(model.modules()):
        model.register_state_dict_pre_hook(refuse)
