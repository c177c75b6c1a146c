"""The attention backend."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor

from fastbackend import paged_attention, write_kv
from fastbackend.engines.sglang.images import has_image_ranges, image_ranges
from fastbackend.engines.sglang.layers import attention_layers, layer_shape, output_rows
from fastbackend.engines.sglang.metadata import Builder, Metadata
from fastbackend.engines.sglang.refusals import refuse, refuse_model, refuse_options, refuse_trees
from fastbackend.engines.sglang.speculation import speculation_of
from fastbackend.engines.sglang.versions import BackendTraits, has_bidirectional_spans, resolved

_SCALES = ("k_scale", "v_scale")


class Backend(BackendTraits, AttentionBackend):
    forward_metadata: Metadata
    keeps_cache: bool = True

    def __init__(self, runner: Any, capability: tuple[int, int]) -> None:
        super().__init__()
        settings = resolved(runner.server_args)
        layers = attention_layers(runner.model)
        refuse_model(runner, layers, capability)
        self.speculation = speculation_of(settings)
        if self.speculation:
            refuse_trees(self.speculation, runner, capability)
            self.needs_cpu_seq_lens = False  # The scheduler would wait for each step's accepted drafts.
        # SGLang's models find the pools under these names.
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.page_size = runner.page_size
        self.shapes = {layer: layer_shape(layer, runner) for layer in layers}
        self._has_image_ranges = has_image_ranges(runner.model, capability)
        self.cache_scales = {layer: _cache_scales(layer, runner) for layer in layers}
        # A batch can pass the scheduler's budget by one whole prompt, and by a token for each decoding request.
        requests, context = runner.req_to_token_pool.req_to_token.shape
        graphs = settings.cuda_graph_config.prefill.bs or []
        budget = max(settings.max_prefill_tokens, settings.chunked_prefill_size or 0, *graphs)
        self._max_tokens = budget + context + requests
        self._builder = self._new_builder(requests)

    def _new_builder(self, max_requests: int) -> Builder:
        slots = self.req_to_token_pool.req_to_token
        return Builder(slots, self.page_size, self.shapes.values(), self._max_tokens, max_requests, self.speculation)

    @property
    def verify_mask(self) -> Any:
        return self._builder.trees and self._builder.trees.mask

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        if max_bs > self._builder.max_requests:  # Prefill graphs, which are captured first, hold none of its buffers.
            self._builder = self._new_builder(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1  # A padding row writes and reads slot 0, which no request owns.

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if has_bidirectional_spans(forward_batch):
            refuse("a prompt with spans that attend both ways")
        self._builder.copy_inputs(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        ranges = image_ranges(forward_batch) if self._has_image_ranges else None
        self.forward_metadata = self._builder.build(forward_batch, ranges)

    def caches(self, layer: Any) -> tuple[Tensor, Tensor]:
        """The layer's keys and values by page. Asking the pool each time lets it wait for a load from host memory."""
        keys, values = self.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        shape = -1, self.page_size, layer.tp_k_head_num, layer.qk_head_dim
        return keys.view(shape), values.view(shape)

    @staticmethod
    def slots(forward_batch: Any) -> Tensor:
        """Where the new keys and values go. A draft model's step gets a column of a matrix, which may be int32."""
        return forward_batch.out_cache_loc.long().contiguous()  # type: ignore[no-any-return]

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
        refuse_options(others)
        step, shape = self.forward_metadata, self.shapes[layer]
        caches, scales = self.caches(layer), self.cache_scales[layer]
        if save_kv_cache and k is not None and v is not None:
            write_kv(k, v, *caches, self.slots(forward_batch), **scales)
        q = q.reshape(-1, shape.num_heads, shape.head_size)
        out, rows = output_rows(q, forward_batch, step.num_tokens)
        paged_attention(
            q if rows is out else q[: step.num_tokens],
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
