"""RoPE, the cache write and attention as one op, so that no compiler can put a copy of q between them."""

from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CompilationConfig
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.v1.attention.backend import AttentionType

from fastbackend import Quantized
from fastbackend.engines.fusion import Attention
from fastbackend.engines.vllm.backend import Backend, split_cache
from fastbackend.ops.library import define_op


# As on vLLM's own attention op: leave a piecewise graph, and let a KV connector load and save the layer.
@eager_break_during_capture
@maybe_transfer_kv_layer
def _rope_attention(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    out: Tensor,
    out_scale: Tensor | None,
    block_scales: Tensor | None,
    layer_name: str,
) -> None:
    metadata, layer, kv_cache, slots = get_attention_context(layer_name)
    q, k, v = layer.fastbackend.split(qkv)
    if slots is not None:  # There is no cache yet while memory is profiled.
        cache = *split_cache(kv_cache), slots
        layer.fastbackend.write(q, k, v, positions, cos_sin, *cache, **layer.impl.cache_scales(layer))
    blocks = None if block_scales is None else block_scales.t()
    layer.impl.forward(layer, q, k, v, kv_cache, metadata, out, out_scale, blocks)


# `qkv` is [tokens, channels], and the three arguments from `out` on are an `Output`.
rope_attention = define_op(
    "vllm_rope_attention(Tensor(a!) qkv, Tensor positions, Tensor cos_sin, Tensor(b!) out, Tensor? out_scale, "
    "Tensor(c!)? block_scales, str layer_name) -> ()",
    _rope_attention,
)


def layer_objection(layer: Any) -> str | None:
    if not issubclass(layer.attn_backend, Backend):
        return "attention is stock"
    if layer.kv_sharing_target_layer_name is not None or layer.attn_type == AttentionType.ENCODER_ONLY:
        return "the layer writes no cache"
    return "--calculate-kv-scales" if getattr(layer, "calculate_kv_scales", False) else None


def attend(attention: Attention, qkv: Tensor, positions: Tensor, table: Tensor) -> Tensor | Quantized:
    out = attention.new_output(qkv)
    rope_attention(qkv, positions, table, *out, attention.core.layer_name)
    return out.result()


def split_graph_like_attention(config: CompilationConfig) -> None:
    """Keep the op out of piecewise CUDA graphs, which are replayed for batches of any make-up."""
    name = "fastbackend::vllm_rope_attention"
    ops = config.splitting_ops or []
    if "vllm::unified_attention_with_output" in ops and name not in ops:
        ops.append(name)
