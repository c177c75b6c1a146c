"""Runs vLLM's unquantized linear layers and LM heads on `linear`, and offers its FP8 methods our kernel."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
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
from fastbackend.engines.four_bit.layers import verdict_of
from fastbackend.engines.held import weight_of
from fastbackend.engines.modules import weight_objection
from fastbackend.engines.report import Report
from fastbackend.engines.vllm.fp8 import fp8_objection, kernel_of, selecting_fp8_kernel


# Only the layer's method is replaced. Collectives and LoRA are in the code around it, and keep working.
class _Apply:
    after_gemm = False

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x.contiguous(), weight_of(layer), bias, constant_weight=True, after_gemm=self.after_gemm)


class LinearMethod(_Apply, UnquantizedLinearMethod):
    pass


class HeadMethod(_Apply, UnquantizedEmbeddingMethod):
    pass


_REPLACEMENTS = {UnquantizedLinearMethod: LinearMethod, UnquantizedEmbeddingMethod: HeadMethod}


def weights_objection(config: VllmConfig) -> str | None:
    """Why our kernels must not read this engine's weights, which they start on before the previous kernel ends."""
    offload = config.offload_config
    return "weights are offloaded" if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size else None


def objection(config: VllmConfig) -> str | None:
    if (backend := config.kernel_config.linear_backend) != "auto":
        return f"--linear-backend {backend} was asked for"
    if getattr(config.compilation_config.pass_config, "fuse_gemm_comms", False):
        return "vLLM fuses its GEMMs with the collectives of tensor parallelism"
    return weights_objection(config)


def building(config: VllmConfig, objection: str | None) -> AbstractContextManager[None]:
    return nullcontext() if objection or fp8_objection(config) else selecting_fp8_kernel()


def take(modules: list[nn.Module], config: VllmConfig, objection: str | None, report: Report) -> None:
    # A model with tied weights and no head of its own multiplies by the embedding layer.
    has_head = any(isinstance(module, ParallelLMHead) for module in modules)
    has_logits = any(isinstance(module, LogitsProcessor) for module in modules)
    head = VocabParallelEmbedding if has_logits and not has_head else ParallelLMHead
    # A later stage of a pipeline may hold a placeholder of the layer's class.
    modules = [module for module in modules if hasattr(module, "quant_method")]
    for kind, layer_class in (("linear", LinearBase), ("LM head", head)):
        for layer in modules:
            if isinstance(layer, layer_class) and kernel_of(layer):
                report.decide(f"FP8 {kind}", None)
            elif isinstance(layer, layer_class) and (verdict := verdict_of(layer)):
                verdict.count_in(report)
            elif isinstance(layer, layer_class) and report.decide(kind, objection or layer_objection(layer, config)):
                layer.quant_method = _REPLACEMENTS[type(layer.quant_method)]()


def layer_objection(layer: Any, config: VllmConfig) -> str | None:
    if type(layer.quant_method) not in _REPLACEMENTS:
        e4m3 = getattr(getattr(layer, "weight", None), "dtype", None) == torch.float8_e4m3fn
        return (fp8_objection(config) if e4m3 else None) or f"run by {type(layer.quant_method).__name__}"
    if "apply" in vars(layer.quant_method):
        return "another plugin has replaced the layer's method"
    return weight_objection(layer)
