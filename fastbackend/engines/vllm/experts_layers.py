"""Runs vLLM's routed experts on `experts`.

Stock code makes a layer's parameters and loads them. Its loaders go by the class of the layer's method, so ours is
a copy of stock's, of a subclass with the same name that prepares the weights and multiplies.
"""

from contextlib import AbstractContextManager
from functools import cache, partial
from traceback import walk_stack
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.utils import replace_parameter

from fastbackend.engines.experts import Experts, ExpertsVerdict, Packer, formats
from fastbackend.engines.four_bit.layers import after_building, class_path
from fastbackend.engines.hooks import objection_of, subclass_objection
from fastbackend.engines.vllm.experts_formats import describe, is_online

# It takes the choice from Transformers' router, and is otherwise vLLM's.
_TRANSFORMERS_RUNNER = "vllm.model_executor.models.transformers.moe:TransformersMoERunner"
# A model with a package of its own may hook stock's kernel, or hand the weights to another one. These do neither.
_MODEL_PACKAGES, _PLAIN_PACKAGES = "vllm.models.", {"qwen3_5"}


class FastbackendExperts:
    """Goes before a method's own class."""

    # vLLM's router chooses, and vLLM's runner calls the shared experts and sums across ranks.
    is_monolithic = skip_forward_padding = has_unpadded_output = False
    described: Experts
    packer: Packer | None

    def process_weights_after_loading(self, layer: Any) -> None:
        # GPTQ's layers have biases whether or not the checkpoint does.
        if self.described.stored is formats.SYMMETRIC_GPTQ and hasattr(layer, "_loaded_expert_biases"):
            for name in {"w13_bias", "w2_bias"} - layer._loaded_expert_biases:
                getattr(layer, name).data.zero_()
        self.described.prepare(layer)
        if self.packer:
            self.packer.seal(layer, self.described, layer.layer_name)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return self.described.run(layer, x, topk_weights, topk_ids, layer.expert_map)


class _OnlineFp8(FastbackendExperts):
    """Stock code rounds the weights as they load, and would then lay them out for its kernel."""

    def process_weights_after_loading(self, layer: Any) -> None:
        super(FastbackendExperts, self).process_weights_after_loading(layer)  # type: ignore[misc]

    def _setup_kernel(
        self, layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        for name, weight, scale in ("w13", w13, w13_scale), ("w2", w2, w2_scale):
            replace_parameter(layer, f"{name}_weight", weight)
            replace_parameter(layer, f"{name}_{self.described.stored.scale}", scale)


@cache
def _subclass(stock: type, online: bool) -> type:
    return type(stock.__name__, (_OnlineFp8 if online else FastbackendExperts, stock), {"__module__": __name__})


def claiming(packer: Packer | None) -> AbstractContextManager[None]:
    """Take each layer of experts that is built inside this context and that we can serve."""
    return after_building((MoERunner,), partial(_claim, packer))


def _claim(packer: Packer | None, runner: Any) -> None:
    if objection := objection_of(_take, runner, packer):
        runner.routed_experts.experts_verdict = ExpertsVerdict(objection)


def _take(runner: Any, packer: Packer | None) -> str | None:
    layer = runner.routed_experts
    method = layer.quant_method
    described = _builder_objection() or _runner_objection(runner) or describe(layer)
    if isinstance(described, str):
        return described
    if objection := described.size_objection() or subclass_objection(FastbackendExperts, FusedMoEMethodBase):
        return objection
    if (described.hidden, described.inner) != (layer.hidden_size, layer.intermediate_size_per_partition):
        if described.stored.kind not in ("", "FP4"):
            return "vLLM has padded them for its own kernel"
        _remake_parameters(layer, described)
    elif not is_online(method) and (objection := described.objection(layer)):
        return objection
    stock: type = type(method)
    ours: Any = object.__new__(_subclass(stock, is_online(method)))
    # vLLM names `experts_cls` in its log.
    vars(ours).update(vars(method), described=described, packer=packer, experts_cls=FastbackendExperts)
    layer.quant_method = ours
    layer.experts_verdict = ExpertsVerdict(described)
    if packer and not is_online(method):
        packer.keep(layer, described)
    return None


def _builder_objection() -> str | None:
    """By the code that is building the layer, which may be that of a drafter or of a model inside another."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(None))
    packages = {module.split(".")[2] for module in modules if module.startswith(_MODEL_PACKAGES)} - _PLAIN_PACKAGES
    return f"{_MODEL_PACKAGES}{min(packages)} may run them with code of its own" if packages else None


def _runner_objection(runner: Any) -> str | None:
    layer, config = runner.routed_experts, runner.moe_config
    parallel = config.moe_parallel_config
    if parallel.dp_size > 1 or parallel.pcp_size > 1 or parallel.is_sequence_parallel:
        return "tokens travel between ranks, in vLLM's all-to-all"
    if config.is_lora_enabled:
        return "LoRA"
    if type(runner) is not MoERunner and class_path(runner) != _TRANSFORMERS_RUNNER:
        return f"run by {type(runner).__name__}"
    if type(layer).forward_modular is not RoutedExperts.forward_modular or type(config) is not FusedMoEConfig:
        return f"run by {type(layer).__name__}"
    if {"apply", "process_weights_after_loading"} & vars(layer.quant_method).keys():
        return "another plugin has replaced the layer's method"
    return "shared experts are among them" if layer.expert_map_manager.num_fused_shared_experts else None


def _remake_parameters(layer: Any, described: Experts) -> None:
    """Without the padding that stock's kernel wants, which would cost memory, bandwidth and a launch."""
    config, hidden, inner = layer.moe_config, described.hidden, described.inner
    for name, _ in list(layer.named_parameters(recurse=False)):
        if name.startswith(("w13_", "w2_")):
            delattr(layer, name)
    layer.hidden_size = config.hidden_dim = hidden
    layer.intermediate_size_per_partition = config.intermediate_size_per_partition = inner
    layer.quant_method.create_weights(
        layer, described.count, hidden, inner, layer.params_dtype, weight_loader=layer.weight_loader
    )
