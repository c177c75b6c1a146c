"""The attention backend of an embedding model whose tokens all see each other. It leaves SGLang's cache untouched."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor

from fastbackend import varlen_attention
from fastbackend.engines.plans import encoder_plans
from fastbackend.engines.sglang.layers import attention_layers, layer_shape, output_rows
from fastbackend.engines.sglang.refusals import refuse_encoder, refuse_options
from fastbackend.engines.sglang.versions import BackendTraits


class EncoderBackend(BackendTraits, AttentionBackend):
    keeps_cache: bool = False

    def __init__(self, runner: Any, capability: tuple[int, int]) -> None:
        super().__init__()
        layers = attention_layers(runner.model)
        refuse_encoder(runner, layers, capability)
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self._shapes = {layer: layer_shape(layer, runner) for layer in layers}

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Prefill graphs break at attention, so nothing here needs a fixed address."""
        lengths = forward_batch.extend_seq_lens_cpu
        seq_start = forward_batch.extend_seq_lens.new_zeros(len(lengths) + 1, dtype=torch.int32)
        torch.cumsum(forward_batch.extend_seq_lens, 0, dtype=torch.int32, out=seq_start[1:])
        self._num_tokens = int(sum(lengths))
        self._plans = encoder_plans(self._shapes.values(), seq_start, self._num_tokens, int(max(lengths)))

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        refuse_options(others)
        shape, tokens = self._shapes[layer], self._num_tokens
        q = q.reshape(-1, shape.num_heads, shape.head_size)
        out, rows = output_rows(q, forward_batch, tokens)
        varlen_attention(
            q[:tokens], k[:tokens], v[:tokens], self._plans[shape], scale=float(layer.scaling),
            softcap=layer.logit_cap or None, sinks=sinks, out=rows,
        )  # fmt: skip
        return out.flatten(1)

    forward_extend = forward
