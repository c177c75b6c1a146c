"""Has SGLang's routers choose with `route`. Any other router stays, and hands its choice to our experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK, TopKOutputFormat
from torch import Tensor

from fastbackend.engines.experts import Routing
from fastbackend.engines.four_bit.layers import class_path
from fastbackend.engines.fusion.probe import is_altered
from fastbackend.engines.hooks import objection_of
from fastbackend.engines.sglang.methods import is_stock
from fastbackend.engines.sglang.versions import first_flag

_LLAMA4 = "sglang.srt.models.llama4:Llama4MoE"
# Unless they have this value, SGLang's router records its choice, moves it, or drops the rows that even out the ranks.
_WATCHED = {
    "attn_dp_size": 1,
    "enable_return_routed_experts": False,
    "expert_distribution_recorder_mode": None,
    "ep_dispatch_algorithm": None,
    "ep_num_redundant_experts": 0,
    "init_expert_location": "trivial",
}


class ScaledChoice(StandardTopKOutput):
    """Its weights include the layer's `routed_scaling_factor`."""


def take_router(block: Any, settings: Any) -> None:
    """For a block whose experts are ours."""
    layer = block.experts
    if type(block.topk) is TopK:  # Stock's kernel might have wanted the choice in a form of its own.
        block.topk.topk_config.output_format = TopKOutputFormat.STANDARD
    objection = objection_of(_take, block, settings)
    layer.experts_verdict = layer.experts_verdict._replace(routing_objection=objection)


def _take(block: Any, settings: Any) -> str | None:
    routing = _settings_objection(settings) or _describe(block)
    if isinstance(routing, str):
        return routing
    if objection := routing.objection(block.experts.num_experts):
        return objection
    block.topk.forward = partial(_forward, block.topk.forward, block.topk.topk_config, routing)
    return None


def _settings_objection(settings: Any) -> str | None:
    if flag := first_flag(settings, _WATCHED):
        return f"{flag} is set"
    if envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get() or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get():
        return "the choice is simulated"
    # Its op for the layer would not hand on that the weights are scaled.
    return "prefill graphs are compiled" if settings.cuda_graph_config.prefill.backend == "tc_piecewise" else None


def _describe(block: Any) -> Routing | str:
    router, layer = block.topk, block.experts
    if type(router) is not TopK:
        return f"run by {type(router).__name__}"
    if is_altered(router) or not is_stock(router, "forward", "forward_cuda"):
        return "the router has a hook or a forward of its own"
    config = router.topk_config
    if layer.num_fused_shared_experts:
        return "shared experts are among the routed ones"
    if config.apply_routed_scaling_factor_on_output:
        return "the router applies a scaling factor of its own"
    scale = layer.moe_runner_config.routed_scaling_factor or 1.0
    routing = Routing(config.top_k, config.scoring_func, config.renormalize, scale=scale)
    if config.custom_routing_function is not None:
        known = class_path(block) == _LLAMA4
        return (
            routing._replace(scoring="sigmoid", renormalize=False) if known else "the model has a function of its own"
        )
    if not config.use_grouped_topk:
        biased_softmax = config.correction_bias is not None and config.scoring_func == "softmax"
        return "SGLang's kernels differ on a bias beside softmax" if biased_softmax else routing
    if layer.num_experts <= config.num_expert_group:
        return "a group has only one expert"
    # With groups and a bias, SGLang takes the sigmoid whatever `scoring_func` says.
    scoring = config.scoring_func if config.correction_bias is None else "sigmoid"
    return routing._replace(scoring=scoring, groups=config.num_expert_group, top_groups=config.topk_group)


def _forward(
    stock: Callable[..., Any],
    config: Any,
    routing: Routing,
    hidden_states: Tensor,
    router_logits: Tensor,
    **options: Any,
) -> Any:
    # Rows that only fill a graph's batch are routed like any other. Nothing reads their output.
    if any(value is not None for name, value in options.items() if name != "num_token_non_padded"):
        return stock(hidden_states, router_logits, **options)
    return ScaledChoice(*routing.choose(router_logits, config.correction_bias), router_logits)
