"""RoPE, the cache write and attention as one op, so that no compiler can put a copy of q between them."""

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CompilationConfig
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer

from fastbackend import rope_write_kv
from fastbackend.engines.vllm.backend import split_cache
from fastbackend.ops.library import define_op


# As on vLLM's own attention op: leave a piecewise graph, and let a KV connector load and save the layer.
@eager_break_during_capture
@maybe_transfer_kv_layer
def _rope_attention(
    qkv: Tensor, positions: Tensor, cos_sin: Tensor, out: Tensor, out_scale: Tensor | None, layer_name: str
) -> None:
    metadata, layer, kv_cache, slots = get_attention_context(layer_name)
    q, k, v = qkv.split_with_sizes((layer.num_heads, layer.num_kv_heads, layer.num_kv_heads), dim=1)
    if slots is not None:  # There is no cache yet while memory is profiled.
        rope_write_kv(q, k, v, positions, cos_sin, *split_cache(kv_cache), slots, **layer.impl.cache_scales(layer))
    layer.impl.forward(layer, q, k, v, kv_cache, metadata, out, out_scale)


# `qkv` is [tokens, heads + 2 * kv_heads, D] and `out` [tokens, heads, D], which is e4m3 if it has a scale.
rope_attention = define_op(
    "vllm_rope_attention(Tensor(a!) qkv, Tensor positions, Tensor cos_sin, Tensor(b!) out, Tensor? out_scale, "
    "str layer_name) -> ()",
    _rope_attention,
)


def split_graph_like_attention(config: CompilationConfig) -> None:
    """Keep the op out of piecewise CUDA graphs, which are replayed for batches of any make-up."""
    name = "fastbackend::vllm_rope_attention"
    ops = config.splitting_ops or []
    if "vllm::unified_attention_with_output" in ops and name not in ops:
        ops.append(name)
