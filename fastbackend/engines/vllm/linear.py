"""Runs vLLM's unquantized linear layers and LM heads on `linear`."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from fastbackend import linear
from fastbackend.engines.modules import weight_objection
from fastbackend.engines.report import Report
from fastbackend.engines.support import e4m3_objection
from fastbackend.engines.vllm.fp8 import kernel_of, method_objection, selecting_fp8_kernel
from fastbackend.engines.vllm.loading import capability
from fastbackend.engines.vllm.versions import maps_weights


# Only the layer's method is replaced. Collectives and LoRA are in the code around it, and keep working.
class _Apply:
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x.contiguous(), layer.weight, bias, constant_weight=True)


class LinearMethod(_Apply, UnquantizedLinearMethod):
    pass


class HeadMethod(_Apply, UnquantizedEmbeddingMethod):
    pass


_REPLACEMENTS = {UnquantizedLinearMethod: LinearMethod, UnquantizedEmbeddingMethod: HeadMethod}


def weights_objection(config: VllmConfig) -> str | None:
    """Why our kernels must not read this engine's weights, which they start on before the previous kernel ends."""
    offload = config.offload_config
    return "weights are offloaded" if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size else None


def take_linear_layers(modules: list[nn.Module], objection: str | None, report: Report) -> None:
    # A model with tied weights and no head of its own multiplies by the embedding layer.
    has_head = any(isinstance(module, ParallelLMHead) for module in modules)
    has_logits = any(isinstance(module, LogitsProcessor) for module in modules)
    head = VocabParallelEmbedding if has_logits and not has_head else ParallelLMHead
    for kind, layer_class in (("linear", LinearBase), ("LM head", head)):
        for layer in modules:
            if isinstance(layer, layer_class) and kernel_of(layer):
                report.decide(f"FP8 {kind}", None)
            elif isinstance(layer, layer_class) and report.decide(kind, objection or _layer_objection(layer)):
                layer.quant_method = _REPLACEMENTS[type(layer.quant_method)]()


def is_ours(layer: Any) -> bool:
    return isinstance(layer.quant_method, LinearMethod) or kernel_of(layer) is not None


def _layer_objection(layer: nn.Module) -> str | None:
    if type(layer.quant_method) not in _REPLACEMENTS:
        return f"run by {type(layer.quant_method).__name__}"
    return weight_objection(layer)


objection = weights_objection


def building(config: VllmConfig, objection: str | None) -> AbstractContextManager[None]:
    mapped = "another process laid out the weights" if maps_weights(config) else None
    return selecting_fp8_kernel(objection or mapped or method_objection(config) or e4m3_objection(capability()))


def take(modules: list[nn.Module], config: VllmConfig, objection: str | None, report: Report) -> None:
    take_linear_layers(modules, objection, report)
