"""Runs SGLang's routed experts on `experts`.

Stock code makes a layer's parameters and loads them. Its loaders go by the class of the layer's method, so the method
stays, and only what it does after loading and in a step is replaced.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatcher
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fastbackend.engines.experts import Experts, ExpertsVerdict, Packer, formats
from fastbackend.engines.four_bit.layers import class_path
from fastbackend.engines.hooks import objection_of
from fastbackend.engines.sglang import experts_updates as updates
from fastbackend.engines.sglang.experts_formats import describe, rounds_at_load, worker_of
from fastbackend.engines.sglang.experts_routing import ScaledChoice, take_router
from fastbackend.engines.sglang.methods import is_stock
from fastbackend.engines.sglang.versions import resolved

# These reach their experts only by calling the layer, with what their `topk` chose. Others read the weights.
_BLOCKS = {
    "sglang.srt.models.deepseek_v2:DeepseekV2MoE",
    "sglang.srt.models.glm4_moe:Glm4MoeSparseMoeBlock",
    "sglang.srt.models.gpt_oss:GptOssSparseMoeBlock",
    "sglang.srt.models.llama4:Llama4MoE",
    "sglang.srt.models.mixtral:MixtralMoE",
    "sglang.srt.models.qwen2_moe:Qwen2MoeSparseMoeBlock",
    "sglang.srt.models.qwen3_moe:Qwen3MoeSparseMoeBlock",
}
# What SGLang picks by itself on a Hopper for those. Other backends change how a checkpoint is loaded.
_BACKENDS = "auto", "triton", "triton_kernel", "marlin"


@contextmanager
def claiming(runner: Any, packer: Packer | None) -> Iterator[None]:
    """A layer is decided on as its block adopts it, which is before any weight is loaded."""
    blocks: list[Any] = []

    def adopt(block: nn.Module, name: str, layer: Any) -> None:
        if isinstance(layer, FusedMoE) and "experts_verdict" not in vars(layer):
            if objection := objection_of(_take, block, layer, packer):
                layer.experts_verdict = ExpertsVerdict(objection)
            else:
                blocks.append(block)

    with register_module_module_registration_hook(adopt):
        yield
    settings = resolved(runner.server_args)
    for block in blocks:
        take_router(block, settings)
    if blocks and packer:
        updates.gather_writes(runner.model, [block.experts for block in blocks])


def _layer_objection(block: nn.Module, layer: Any) -> str | None:
    if class_path(block) not in _BLOCKS:
        return f"fastbackend does not know how {type(block).__name__} uses them"
    if type(layer) is not FusedMoE or type(layer.dispatcher) is not StandardDispatcher:
        return "tokens travel between ranks, in SGLang's all-to-all"
    if (backend := get_moe_runner_backend().value) not in _BACKENDS:
        return f"SGLang chose the {backend} backend"
    if class_path(layer.quant_method).startswith("sglang.srt.layers.moe."):  # It wraps the format's method.
        return f"run by {type(layer.quant_method).__name__}"
    names = "apply", "apply_weights", "process_weights_after_loading"
    if not all(is_stock(part, *names) for part in (layer.quant_method, worker_of(layer))):
        return "another plugin has changed its method"
    return None


def _take(block: nn.Module, layer: Any, packer: Packer | None) -> str | None:
    described = _layer_objection(block, layer) or describe(layer)
    if isinstance(described, str):
        return described
    plain, online = described.stored is formats.PLAIN, rounds_at_load(layer)
    # Such a layer holds each matrix transposed, and is put right below.
    transposed = plain and getattr(layer, "use_triton_kernels", False)
    if objection := described.size_objection() if online or transposed else described.objection(layer):
        return objection
    expert_map = [layer._map_global_expert_id_to_local_expert_id(expert) for expert in range(layer.num_experts)]

    for stack in described.stacks(layer):
        if transposed:
            weight = stack.given("weight")
            weight.data, layer.use_triton_kernels = weight.data.view(stack.count, stack.n, stack.k), False
        if (bias := stack.given("weight_bias")) is not None and not described.stored.read_codes:
            bias.data = bias.data.to(described.dtype)  # Loading then rounds it, and no copy can go stale.
    if plain and described.interleaved:
        updates.part_gate_from_up(layer)
        described = replace(described, interleaved=False)
    if layer.moe_ep_size > 1:
        layer.dispatcher.skip_local_expert_mapping = True  # The kernel does it, with no launch.
        layer.register_buffer("expert_map", torch.tensor(expert_map, dtype=torch.int32), persistent=False)

    method = layer.quant_method
    rounding = method.process_weights_after_loading if online else None
    method.process_weights_after_loading = partial(_process, described, rounding, packer)
    method.restore_weights_before_loading = lambda layer: None
    method.apply = partial(_apply, described)
    layer.experts_verdict = ExpertsVerdict(described)
    if packer and plain:
        packer.keep(layer, described)
    return None


def _process(described: Experts, rounding: Callable[[Any], None] | None, packer: Packer | None, layer: Any) -> None:
    """After loading, and again after some kinds of update."""
    if rounding:
        rounding(layer)
    again, layer.experts_prepared = hasattr(layer, "experts_prepared"), True
    # Llama 4 writes its FP8 scales past their loader. Any other update takes effect as it is written.
    if not again or described.stored is formats.FP8:
        described.prepare(layer)
    if again:
        return
    if described.stored.read_codes:
        updates.refuse_updates(layer)
    elif described.stored is formats.FP8 and not rounding:
        updates.follow_scales(layer, described)
    elif packer:
        packer.seal(layer, described, layer.layer_name)


def _apply(described: Experts, layer: Any, dispatch_output: Any) -> Any:
    choice, factor = dispatch_output.topk_output, layer.moe_runner_config.routed_scaling_factor
    weights = choice.topk_weights
    if factor not in (None, 1) and not isinstance(choice, ScaledChoice):
        weights = weights * factor
    expert_map = layer.expert_map if layer.moe_ep_size > 1 else None
    # Never in place, which is only a suggestion: shared experts may still be reading the input on another stream.
    return StandardCombineInput(
        described.run(layer, dispatch_output.hidden_states, weights, choice.topk_ids, expert_map)
    )
