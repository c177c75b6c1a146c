"""How both attention backends read SGLang's attention layers, and where they put the result."""

from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor, nn

from fastbackend.engines.plans import LayerShape


def attention_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, RadixAttention)]


def layer_shape(layer: Any, runner: Any) -> LayerShape:
    # SGLang counts the earlier tokens that a query sees, and we count the query too.
    window = layer.sliding_window_size + 1 if (layer.sliding_window_size or -1) > 0 else None
    chunk = runner.attention_chunk_size if getattr(layer, "use_irope", False) else None
    return LayerShape(layer.tp_q_head_num, layer.tp_k_head_num, layer.qk_head_dim, window, chunk)


def output_rows(q: Tensor, forward_batch: Any, num_tokens: int) -> tuple[Tensor, Tensor]:
    """The output, and those of its rows that attention must write."""
    # Between the pieces of a prefill graph, this is where the next piece reads.
    given = getattr(forward_batch, "_attn_output", None)
    out = q.new_empty(q.shape) if given is None else given.view(q.shape)
    return out, out if q.shape[0] == num_tokens else out.zero_()[:num_tokens]  # Padded for a collective.
