"""RoPE, the cache write and attention as one op, so that no compiler can put a copy of q between them."""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CompilationConfig
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer

from fastbackend import Quantized
from fastbackend.engines.fusion import Attention
from fastbackend.engines.vllm.backend import Backend, split_cache
from fastbackend.ops.library import define_op


# As on vLLM's own attention op: leave a piecewise graph, and let a KV connector load and save the layer.
@eager_break_during_capture
@maybe_transfer_kv_layer
def _rope_attention(
    qkv: Tensor, positions: Tensor, cos_sin: Tensor, out: Tensor, out_scale: Tensor | None, layer_name: str
) -> None:
    metadata, layer, kv_cache, slots = get_attention_context(layer_name)
    q, k, v = layer.fastbackend.split(qkv)
    if slots is not None:  # There is no cache yet while memory is profiled.
        cache = *split_cache(kv_cache), slots
        layer.fastbackend.write(q, k, v, positions, cos_sin, *cache, **layer.impl.cache_scales(layer))
    layer.impl.forward(layer, q, k, v, kv_cache, metadata, out, out_scale)


# `qkv` is [tokens, channels] and `out` [tokens, heads, D], which is e4m3 if it has a scale.
rope_attention = define_op(
    "vllm_rope_attention(Tensor(a!) qkv, Tensor positions, Tensor cos_sin, Tensor(b!) out, Tensor? out_scale, "
    "str layer_name) -> ()",
    _rope_attention,
)


def layer_objection(layer: Any) -> str | None:
    if layer.attn_backend is not Backend:
        return "attention is stock"
    if layer.kv_sharing_target_layer_name is not None:
        return "the layer writes no cache"
    return "--calculate-kv-scales" if getattr(layer, "calculate_kv_scales", False) else None


def attend(attention: Attention, qkv: Tensor, positions: Tensor, table: Tensor) -> Tensor | Quantized:
    reader, heads = attention.out, attention.heads
    scale = reader.operands().input_scale if reader.takes_e4m3 and not attention.gated else None
    # A piecewise graph reads this at a fixed address, so it must come from the graph before and not from the op.
    out = qkv.new_empty((qkv.shape[0], heads.query, heads.size), dtype=None if scale is None else torch.float8_e4m3fn)
    rope_attention(qkv, positions, table, out, scale, attention.core.layer_name)
    out = out.view(-1, heads.query * heads.size)
    return out if scale is None else Quantized(out, scale)


def split_graph_like_attention(config: CompilationConfig) -> None:
    """Keep the op out of piecewise CUDA graphs, which are replayed for batches of any make-up."""
    name = "fastbackend::vllm_rope_attention"
    ops = config.splitting_ops or []
    if "vllm::unified_attention_with_output" in ops and name not in ops:
        ops.append(name)
