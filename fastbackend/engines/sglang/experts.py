"""The `experts` part. SGLang's code for experts is imported only by an engine that may take them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from fastbackend.engines.experts import Packer, count_experts
from fastbackend.engines.four_bit.layers import loader_objection
from fastbackend.engines.hooks import hook_objection, objection_of
from fastbackend.engines.parts import packs_weights
from fastbackend.engines.report import Report
from fastbackend.engines.sglang import logger
from fastbackend.engines.sglang.versions import first_flag, packing_setting_objection, resolved
from fastbackend.engines.support import experts_objection

# With its module, scripts/check-release finds it.
_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer:FusedMoE"
# Arguments that leave experts to stock unless they have this value. No release has all of them.
_UNSERVED = {
    "enable_eplb": False,
    "elastic_ep_backend": None,
    "dwdp_size": 1,
    "moe_a2a_backend": "none",
    "enable_torch_compile": False,
}


def _objection(runner: Any, capability: tuple[int, int]) -> str | None:
    settings = resolved(runner.server_args)
    if flag := first_flag(settings, _UNSERVED):
        return f"{flag} is set"
    if settings.enable_lora or settings.lora_paths:
        return "LoRA"
    draft_format = settings.speculative_draft_load_format if runner.is_draft_worker else None
    return (
        experts_objection(capability)
        or packing_setting_objection(settings)
        or loader_objection(draft_format or settings.load_format)
        or hook_objection(f"{__package__}.experts_layers")
    )


def claiming(
    runner: Any, capability: tuple[int, int], objections: dict[str, str | None]
) -> AbstractContextManager[None]:
    """Take each layer of experts that is built inside this context and that we can serve."""
    if objections["experts"] or objection_of(_objection, runner, capability):
        return nullcontext()
    from fastbackend.engines.sglang import experts_layers

    # An overlapped start captures its graphs on made-up weights, whose packed form has no room for the real ones.
    serial = getattr(resolved(runner.server_args), "startup_weight_load_mode", "serial") == "serial"
    packs = packs_weights() and serial and not objections["linear"]
    return experts_layers.claiming(runner, Packer(logger) if packs else None)


def count(
    modules: list[nn.Module], runner: Any, capability: tuple[int, int], objection: str | None, report: Report
) -> None:
    objection = objection or objection_of(_objection, runner, capability)
    count_experts(modules, _LAYER.partition(":")[2], objection, report)


def runs_our_experts(block: Any) -> bool:
    """Whether it is a model's block around a layer that we have taken."""
    verdict = getattr(getattr(block, "experts", None), "experts_verdict", None)
    return verdict is not None and not isinstance(verdict.experts, str)


def shared_experts(block: nn.Module) -> list[nn.Module]:
    names = ("shared_expert", "shared_experts") if runs_our_experts(block) else ()
    return [child for name, child in block.named_children() if name in names]
