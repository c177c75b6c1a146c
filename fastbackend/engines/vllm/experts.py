"""The `experts` part. vLLM's code for experts is imported only by an engine that may take them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from fastbackend.engines.experts import Packer, count_experts
from fastbackend.engines.four_bit.layers import loader_objection
from fastbackend.engines.hooks import hook_objection, objection_of
from fastbackend.engines.parts import disabled_parts, packs_weights
from fastbackend.engines.report import Report
from fastbackend.engines.support import experts_objection
from fastbackend.engines.vllm import linear, logger
from fastbackend.engines.vllm.versions import maps_weights

# With its module, scripts/check-release finds it.
_LAYER = "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts"


def objection(config: VllmConfig) -> str | None:
    return (
        experts_objection(tuple(current_platform.get_device_capability()))
        or _settings_objection(config)
        or hook_objection(f"{__package__}.experts_layers", f"{__package__}.experts_routing")
    )


def _settings_objection(config: VllmConfig) -> str | None:
    if (backend := config.kernel_config.moe_backend) != "auto":
        return f"--moe-backend {backend} was asked for"
    if config.parallel_config.enable_eplb:
        return "EPLB moves experts between ranks"
    if maps_weights(config):
        return "the weights are shared with another process"
    overrides = getattr(getattr(config.model_config, "quantization_config", None), "moe", None)
    if getattr(overrides, "activation", None):
        return "quantized inputs were asked for"
    loads = config.load_config, getattr(config.speculative_config, "draft_load_config", None)
    by_loader = (loader_objection(load.load_format) for load in loads if load)
    return linear.weights_objection(config) or next(filter(None, by_loader), None)


def building(config: VllmConfig, objection: str | None) -> AbstractContextManager[None]:
    if objection:
        return nullcontext()
    from fastbackend.engines.vllm.experts_layers import claiming

    packs = packs_weights() and not objection_of(_packing_objection, config)
    return claiming(Packer(logger) if packs else None)


def _packing_objection(config: VllmConfig) -> str | None:
    """Packing the linear layers is what makes vLLM reload layer by layer."""
    from fastbackend.engines.vllm.packing import engine_objection

    return "linear is off" if "linear" in disabled_parts() else linear.objection(config) or engine_objection(config)


def take(modules: list[nn.Module], config: VllmConfig, objection: str | None, report: Report) -> None:
    if not objection:
        from fastbackend.engines.vllm.experts_routing import take_router

        for runner in filter(runs_our_experts, modules):
            take_router(runner)
    count_experts(modules, _LAYER.partition(":")[2], objection, report)


def runs_our_experts(module: Any) -> bool:
    """Whether it is vLLM's runner of a layer that we have taken."""
    layer: Any = dict(module.named_children()).get("routed_experts")
    return hasattr(layer, "experts_verdict") and not isinstance(layer.experts_verdict.experts, str)
