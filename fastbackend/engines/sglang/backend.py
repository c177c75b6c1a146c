"""The attention backend."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from fastbackend import paged_attention, write_kv
from fastbackend.engines.plans import LayerShape
from fastbackend.engines.sglang import arguments
from fastbackend.engines.sglang.metadata import Builder, Metadata
from fastbackend.engines.sglang.refusals import refuse, refuse_model
from fastbackend.engines.sglang.versions import BackendTraits, has_bidirectional_spans, resolved

_SCALES = ("k_scale", "v_scale")


class Backend(BackendTraits, AttentionBackend):
    forward_metadata: Metadata

    def __init__(self, runner: Any) -> None:
        super().__init__()
        settings = resolved(runner.server_args)
        layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
        refuse_model(runner, layers, arguments.capability(runner.device, runner.gpu_id) or (0, 0))
        # SGLang's models find the pools under these names.
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self._page_size = runner.page_size
        self._shapes = {layer: _shape(layer) for layer in layers}
        self.cache_scales = {layer: _cache_scales(layer, runner) for layer in layers}
        # A batch can pass the scheduler's budget by one whole prompt, and by a token for each decoding request.
        requests, context = runner.req_to_token_pool.req_to_token.shape
        graphs = settings.cuda_graph_config.prefill.bs or []
        budget = max(settings.max_prefill_tokens, settings.chunked_prefill_size or 0, *graphs)
        self._max_tokens = budget + context + requests
        self._builder = self._new_builder(requests)

    def _new_builder(self, max_requests: int) -> Builder:
        slots = self.req_to_token_pool.req_to_token
        return Builder(slots, self._page_size, self._shapes.values(), self._max_tokens, max_requests)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        if max_bs > self._builder.max_requests:  # Prefill graphs, which are captured first, hold none of its buffers.
            self._builder = self._new_builder(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1  # A padding row writes and reads slot 0, which no request owns.

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if has_bidirectional_spans(forward_batch):
            refuse("a prompt with spans that attend both ways")
        self._builder.copy_pages(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self.forward_metadata = self._builder.build(forward_batch)

    def caches(self, layer: Any) -> tuple[Tensor, Tensor]:
        """The layer's keys and values by page. Asking the pool each time lets it wait for a load from host memory."""
        keys, values = self.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        shape = -1, self._page_size, layer.tp_k_head_num, layer.qk_head_dim
        return keys.view(shape), values.view(shape)

    def forward(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        if others and (unknown := [name for name, value in others.items() if value is not None]):
            refuse(f"attention with {', '.join(unknown)}")
        step, shape = self.forward_metadata, self._shapes[layer]
        caches, scales = self.caches(layer), self.cache_scales[layer]
        if save_kv_cache and k is not None and v is not None:
            write_kv(k, v, *caches, forward_batch.out_cache_loc, **scales)
        q = q.reshape(-1, shape.num_heads, shape.head_size)
        # Between the pieces of a prefill graph, this is where the next piece reads.
        given = getattr(forward_batch, "_attn_output", None)
        out = rows = q.new_empty(q.shape) if given is None else given.view(q.shape)
        if q.shape[0] != step.num_tokens:  # Padded for a collective.
            q, rows = q[: step.num_tokens], out.zero_()[: step.num_tokens]
        paged_attention(
            q,
            *caches,
            step.block_table,
            step.query_start,
            step.seq_lens,
            scale=float(layer.scaling),
            window=shape.window,
            softcap=layer.logit_cap or None,
            sinks=sinks,
            plan=step.plans[shape],
            out=rows,
            max_query_len=step.max_query_len,
            **scales,
        )
        return out.flatten(1)

    forward_extend = forward_decode = forward


def _cache_scales(layer: Any, runner: Any) -> dict[str, Any]:
    """A checkpoint may hold scales even though the cache is not quantized."""
    if runner.kv_cache_dtype != torch.float8_e4m3fn or layer.k_scale is None:
        return {}
    # They are parameters if they came with the weights, and numbers if from --quantization-param-path.
    device = runner.req_to_token_pool.req_to_token.device
    return {name: torch.as_tensor(getattr(layer, name), dtype=torch.float32, device=device).data for name in _SCALES}


def _shape(layer: Any) -> LayerShape:
    # SGLang counts the earlier tokens that a query sees, and we count the query too.
    window = layer.sliding_window_size + 1 if (layer.sliding_window_size or -1) > 0 else None
    return LayerShape(layer.tp_q_head_num, layer.tp_k_head_num, layer.qk_head_dim, window)
