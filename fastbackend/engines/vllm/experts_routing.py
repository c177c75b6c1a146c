"""Has vLLM's routers choose with `route`. Any other router stays, and hands its choice to our experts."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from fastbackend.engines.experts import Routing
from fastbackend.engines.hooks import objection_of

_LLAMA4 = "vllm.model_executor.models.llama4:Llama4MoE.custom_routing_function"


def take_router(runner: Any) -> None:
    """For a model that has been built, since some change their routers as they are."""
    layer, router = runner.routed_experts, runner.router
    objection = objection_of(_take, router, layer.global_num_experts)
    layer.experts_verdict = layer.experts_verdict._replace(routing_objection=objection)


def _take(router: Any, experts: int) -> str | None:
    routing = _describe(router, experts)
    if isinstance(routing, str):
        return routing
    if objection := routing.objection(experts):
        return objection
    # The code around this method records the choice for --enable-return-routed-experts.
    router._compute_routing = partial(_compute_routing, router, routing)
    return None


def _describe(router: Any, experts: int) -> Routing | str:
    kind = type(router)
    if kind not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter, CustomRoutingRouter):
        return f"run by {kind.__name__}"
    if {"_compute_routing", "_select_experts", "select_experts"} & vars(router).keys():
        return "the router's method has been replaced"
    if kind is CustomRoutingRouter:
        function = router.custom_routing_function
        path = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"
        return Routing(router.top_k, "sigmoid", False) if path == _LLAMA4 else "the model has a function of its own"
    if any(getattr(router, name, None) is not None for name in ("_hash_indices_table", "bias_vl")):
        return "the choice depends on the token's id"
    routing = Routing(router.top_k, router.scoring_func, router.renormalize)
    if kind is FusedTopKRouter:
        return routing
    routing = routing._replace(scale=router.routed_scaling_factor)
    if kind is FusedTopKBiasRouter:
        return routing
    if experts <= router.num_expert_group:  # vLLM then scores in another way.
        return "a group has only one expert"
    return routing._replace(groups=router.num_expert_group, top_groups=router.topk_group)


def _compute_routing(
    router: Any, routing: Routing, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    # Earlier releases route padding like any token.
    padding = getattr(base_router, "get_moe_padding_mask", lambda _: None)(len(router_logits))
    return routing.choose(router_logits, getattr(router, "e_score_correction_bias", None), padding)
