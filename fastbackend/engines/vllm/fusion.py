"""Cuts a Llama-style decoder layer down to eight kernels, by replacing the `forward` of its modules.

FP8 layers that scale their input by token or block need two more, which quantize for the O and down projections.
The modules, their parameters and their names stay vLLM's, so loading, reloading and sharding are untouched.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.model_loader import utils as loader
from vllm.model_executor.models.registry import ModelRegistry

from fastbackend import add_rms_norm, gated_linear, rms_norm
from fastbackend.engines.modules import forward_is, mlp_objection, residual_norms
from fastbackend.engines.report import Report
from fastbackend.engines.support import norm_objection, rope_objection
from fastbackend.engines.vllm.backend import Backend
from fastbackend.engines.vllm.fp8 import kernel_of, method_objection, operands_of
from fastbackend.engines.vllm.linear import LinearMethod, is_ours, weights_objection
from fastbackend.engines.vllm.rope_attention import rope_attention, split_graph_like_attention
from fastbackend.engines.vllm.versions import maps_weights

_MODELS = "vllm.model_executor.models"
# Its classes whose `forward` does what its replacement below does.
_ATTENTIONS = ("llama.LlamaAttention", "mistral.MistralAttention", "qwen2.Qwen2Attention")
_MLPS = ("llama.LlamaMLP", "mistral.MistralMLP", "qwen2.Qwen2MLP", "qwen3.Qwen3MLP")
# And those that hand a norm's output to attention or the MLP and to nothing else.
_LAYERS = (
    "llama.LlamaDecoderLayer",
    "mistral.MistralDecoderLayer",
    "qwen2.Qwen2DecoderLayer",
    "qwen3.Qwen3DecoderLayer",
)


def fusion_objection(config: VllmConfig) -> str | None:
    if config.lora_config is not None:
        return "LoRA"
    return method_objection(config)


def fuse(modules: list[nn.Module], config: VllmConfig, objection: str | None, report: Report) -> None:
    layers: list[Any] = [module for module in modules if forward_is(getattr(module, "mlp", None), _MODELS, _MLPS)]
    linears = (module for layer in layers for module in layer.modules() if isinstance(module, LinearBase))
    if config.quant_config is not None and not all(map(is_ours, linears)):
        objection = objection or "vLLM fuses its own quantized layers"
    if objection or not layers:
        report.decide("fusion", objection or "no Llama-style decoder layers")
        return
    norms = residual_norms(modules, layers, RMSNorm)
    norms = [norm for norm in norms if report.decide("add+RMSNorm", _norm_objection(norm, config))]
    for norm in norms:
        norm.forward = MethodType(_norm_forward, norm)
    for layer in layers:
        readers = {}
        attention = getattr(layer, "self_attn", None)
        if attention is not None and report.decide("RoPE+KV write", _attention_objection(attention)):
            attention.forward = MethodType(_attention_forward, attention)
            split_graph_like_attention(config.compilation_config)
            readers["input_layernorm"] = attention.qkv_proj
        gate_up = layer.mlp.gate_up_proj
        if report.decide("gate/up+SiLU", mlp_objection(layer.mlp, LinearMethod, SiluAndMul, is_ours(gate_up))):
            layer.mlp.forward = MethodType(_mlp_forward, layer.mlp)
            if getattr(layer, "ada_rms_norm_t_cond", None) is None:  # Mistral's option to scale the norm's output
                readers["post_attention_layernorm"] = gate_up
        for name, reader in readers.items() if forward_is(layer, _MODELS, _LAYERS) else ():
            norm = getattr(layer, name)
            if norm in norms and kernel_of(reader) and report.decide("RMSNorm+quantize", None):
                norm.reader = (reader,)  # in a tuple, or it would become a submodule
                norm.forward = MethodType(_quantizing_norm_forward, norm)


def _norm_objection(norm: Any, config: VllmConfig) -> str | None:
    if config.parallel_config.tensor_parallel_size > 1:
        return "vLLM fuses them with the all-reduce of tensor parallelism"
    if not norm.has_weight or norm.variance_size_override is not None or norm.weight.dtype != config.model_config.dtype:
        return "not a plain RMSNorm"
    return norm_objection(norm.hidden_size)


def _norm_forward(self: Any, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    if x.dim() != 2:
        return RMSNorm.forward(self, x, residual)
    if residual is None:
        return rms_norm(x, self.weight.data, self.variance_epsilon)
    return add_rms_norm(x, residual, self.weight.data, self.variance_epsilon)


def _quantizing_norm_forward(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    [reader] = self.reader
    operands = reader.fastbackend_kernel.operands(reader)
    quantized, total = operands.norm(x, residual, self.weight.data, self.variance_epsilon)
    return quantized if residual is None else (quantized, total)


def _attention_objection(module: Any) -> str | None:
    if not forward_is(module, _MODELS, _ATTENTIONS) or any(
        getattr(module, a, False) for a in ("qk_norm", "do_llama_4_scaling")
    ):
        return "q and k get more than RoPE"
    if module.attn.attn_backend is not Backend:
        return "attention is stock"
    if module.attn.kv_sharing_target_layer_name is not None:
        return "the layer writes no cache"
    if getattr(module.attn, "calculate_kv_scales", False):
        return "--calculate-kv-scales"
    rope = module.rotary_emb
    # Scaled variants such as Llama 3's and YaRN only fill the table differently.
    if not isinstance(rope, RotaryEmbedding) or type(rope).forward_native is not RotaryEmbedding.forward_native:
        return f"RoPE is {type(rope).__name__}"
    return rope_objection(module.head_dim, rope.rotary_dim, rope.is_neox_style)


def _attention_forward(self: Any, positions: Tensor, hidden_states: Any) -> Tensor:
    if kernel := kernel_of(self.qkv_proj):  # The norm may have quantized the input, and vLLM's layer expects a tensor.
        qkv = kernel.apply_weights(self.qkv_proj, hidden_states, self.qkv_proj.bias)
    else:
        qkv, _ = self.qkv_proj(hidden_states)
    qkv = qkv.view(-1, self.num_heads + 2 * self.num_kv_heads, self.head_dim)
    reader = operands_of(self.o_proj)
    out_scale = reader.input_scale if reader else None
    dtype = qkv.dtype if out_scale is None else torch.float8_e4m3fn
    # A piecewise graph reads this at a fixed address, so it must come from the graph before and not from the op.
    out = qkv.new_empty((qkv.shape[0], self.num_heads, self.head_dim), dtype=dtype)
    rope_attention(qkv, positions, self.rotary_emb.cos_sin_cache, out, out_scale, self.attn.layer_name)
    return self.o_proj(out.view(-1, self.q_size))[0]


def _mlp_forward(self: Any, x: Any) -> Tensor:
    if gate_up := operands_of(self.gate_up_proj):
        return self.down_proj(gate_up.gated_linear(x, operands_of(self.down_proj)))[0]
    return self.down_proj(gated_linear(x.contiguous(), self.gate_up_proj.weight, constant_weight=True))[0]


def objection(config: VllmConfig) -> str | None:
    return weights_objection(config) or fusion_objection(config)


def building(config: VllmConfig, objection: str | None) -> AbstractContextManager[None]:
    return nullcontext() if objection or maps_weights(config) else native_llama()


take = fuse


@contextmanager
def native_llama() -> Iterator[None]:
    """Build Llama from vLLM's own layers, which fusion knows. 0.35 ships them, but defaults to Transformers."""
    name = "LlamaForCausalLM"
    with patch.dict(ModelRegistry.models), patch.dict(loader._MODEL_ARCH_BY_HASH, clear=True):
        if getattr(ModelRegistry.models[name], "class_name", None) == "TransformersForCausalLM":
            ModelRegistry.register_model(name, f"vllm.model_executor.models.llama:{name}")
        yield
