"""Cuts a Llama-style decoder layer down to eight kernels (up to ten in FP8), by replacing the `forward` of its modules.

The modules, their parameters and their names stay SGLang's, so loading, reloading and sharding are untouched.
"""

from functools import partial
from typing import Any

from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from torch import Tensor, nn

from fastbackend import add_rms_norm, gated_linear, rms_norm, rope_write_kv
from fastbackend.engines.modules import forward_is, mlp_objection, residual_norms
from fastbackend.engines.report import Report
from fastbackend.engines.sglang.backend import Backend
from fastbackend.engines.sglang.fp8 import activations, is_fp8, operands
from fastbackend.engines.sglang.linear import LinearMethod, is_ours
from fastbackend.engines.sglang.versions import first_position, gathers_inside_linear_layers, resolved
from fastbackend.engines.support import dtype_objection, norm_objection, rope_objection

_MODELS = "sglang.srt.models"
# Its classes whose `forward` does what its replacement below does. Mistral is built from Llama's, and Qwen3's MLP is
# Qwen2's. Attention classes must match exactly, since a subclass can change `forward` through its helper methods.
_ATTENTIONS = (f"{_MODELS}.llama.LlamaAttention", f"{_MODELS}.qwen2.Qwen2Attention")
_MLPS = ("llama.LlamaMLP", "qwen2.Qwen2MLP")
# And those that hand a norm's output to attention or the MLP and to nothing else.
_LAYERS = ("llama.LlamaDecoderLayer", "qwen2.Qwen2DecoderLayer")


def fusion_objection(runner: Any, settings: Any) -> str | None:
    if settings.enable_lora or settings.lora_paths:
        return "LoRA"
    if gathers_inside_linear_layers(settings):
        return "sequence parallelism"
    return dtype_objection(runner.dtype)


def take_decoder_layers(modules: list[nn.Module], runner: Any, backend: Any, report: Report) -> None:
    objection = fusion_objection(runner, resolved(runner.server_args))
    layers: list[Any] = [module for module in modules if forward_is(getattr(module, "mlp", None), _MODELS, _MLPS)]
    linears = (module for layer in layers for module in layer.modules() if isinstance(module, LinearBase))
    if runner.model_config.quantization is not None and not all(map(is_ours, linears)):
        objection = objection or "SGLang fuses its own quantized layers"
    if objection or not layers:
        report.decide("fusion", objection or "no Llama-style decoder layers")
        return
    norms = residual_norms(modules, layers, RMSNorm)
    norms = [norm for norm in norms if report.decide("add+RMSNorm", _norm_objection(norm, runner))]
    for norm in norms:
        norm.forward = partial(_norm_forward, norm, None)
    for layer in layers:
        attention, gate_up = getattr(layer, "self_attn", None), layer.mlp.gate_up_proj
        rope_fused = attention is not None and report.decide("RoPE+KV write", _attention_objection(attention, backend))
        if rope_fused:
            layer.self_attn.forward = partial(_attention_forward, attention, backend)
        if report.decide("gate/up+SiLU", mlp_objection(layer.mlp, LinearMethod, SiluAndMul, is_fp8(gate_up))):
            layer.mlp.forward = partial(_mlp_forward, layer.mlp)
            layer.mlp.down_proj.quant_method.after_gemm = True
        # With stock attention, SGLang may gather a norm's output across GPUs before anything reads it.
        if rope_fused and forward_is(layer, _MODELS, _LAYERS):
            readers = {layer.input_layernorm: layer.self_attn.qkv_proj, layer.post_attention_layernorm: gate_up}
            for norm, reader in readers.items():
                if norm in norms and is_fp8(reader) and report.decide("RMSNorm+quantize", None):
                    norm.forward = partial(_norm_forward, norm, reader)


def _norm_objection(norm: Any, runner: Any) -> str | None:
    options = norm.variance_size_override, norm.cast_x_before_out_mul, norm.fp32_residual, norm.override_orig_dtype
    if any(options) or not norm.has_weight or norm.weight.dtype != runner.dtype:
        return "not a plain RMSNorm"
    return norm_objection(norm.hidden_size)


def _norm_forward(
    self: Any,
    fp8_reader: Any,
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    **others: Any,
) -> Any:
    if x.dim() != 2 or post_residual_addition is not None or others:
        return RMSNorm.forward(self, x, residual, post_residual_addition, **others)
    if fp8_reader is not None:
        quantized, total = operands(fp8_reader).norm(x, residual, self.weight.data, self.variance_epsilon)
        return quantized if residual is None else (quantized, total)
    if residual is None:
        return rms_norm(x, self.weight.data, self.variance_epsilon)
    return add_rms_norm(x, residual, self.weight.data, self.variance_epsilon)


def _attention_objection(module: Any, backend: Any) -> str | None:
    if f"{type(module).__module__}.{type(module).__name__}" not in _ATTENTIONS:
        return "q and k get more than RoPE"
    if not isinstance(backend, Backend):
        return "attention is stock"
    rope = module.rotary_emb
    # Scaled variants such as Llama 3's and YaRN only fill the table differently.
    methods = "forward", "forward_native", "forward_cuda"
    if any(getattr(type(rope), name, None) is not getattr(RotaryEmbedding, name) for name in methods):
        return f"RoPE is {type(rope).__name__}"
    if first_position(rope):
        return "RoPE's table does not start at position 0"
    return rope_objection(module.head_dim, rope.rotary_dim, rope.is_neox_style)


def _attention_forward(
    self: Any, backend: Backend, positions: Tensor, hidden_states: Any, forward_batch: Any
) -> Tensor:
    qkv, _ = self.qkv_proj(hidden_states)
    heads = self.num_heads, self.num_kv_heads, self.num_kv_heads
    q, k, v = qkv.view(-1, sum(heads), self.head_dim).split_with_sizes(heads, dim=1)
    # A prefill graph captures the write: its padding rows go to slot 0. It breaks only at `self.attn`.
    caches, scales = backend.caches(self.attn), backend.cache_scales[self.attn]
    rope_write_kv(q, k, v, positions, self.rotary_emb.cos_sin_cache, *caches, forward_batch.out_cache_loc, **scales)
    return self.o_proj(self.attn(q.flatten(1), None, None, forward_batch, save_kv_cache=False))[0]


def _mlp_forward(self: Any, x: Any, forward_batch: Any = None) -> Tensor:
    if is_fp8(self.gate_up_proj):
        reader = operands(self.down_proj) if is_fp8(self.down_proj) else None
        return self.down_proj(operands(self.gate_up_proj).gated_linear(activations(x), reader))[0]
    return self.down_proj(
        gated_linear(x.contiguous(), self.gate_up_proj.weight, constant_weight=True, after_gemm=False)
    )[0]
