"""Attention of encoder-only layers, which keep no cache: each request's tokens all see each other."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionMetadataBuilder, AttentionType, CommonAttentionMetadata

from fastbackend import varlen_attention
from fastbackend.engines.plans import LayerShape, encoder_plans
from fastbackend.engines.vllm.backend import Backend, Impl


@dataclass
class EncoderMetadata:
    num_tokens: int
    plans: dict[LayerShape, Any]


class EncoderBuilder(AttentionMetadataBuilder):
    """Its plans are new in each step, so it keeps the default of no full CUDA graphs. Pooling models have none."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> EncoderMetadata:
        batch = common_attn_metadata
        starts, tokens = batch.query_start_loc[: batch.num_reqs + 1], int(batch.num_actual_tokens)
        return EncoderMetadata(tokens, encoder_plans(self._shapes, starts, tokens, int(batch.max_query_len)))

    @cached_property
    def _shapes(self) -> set[LayerShape]:
        layers = self.vllm_config.compilation_config.static_forward_context
        return {layers[name].impl.shape for name in self.layer_names}


class EncoderImpl(Impl):
    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Any,
        value: Any,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # Memory profiling, or the capture of the graphs between attention layers.
            return output.zero_()
        q, k, v, out = query, key, value, output
        if query.shape[0] != attn_metadata.num_tokens:  # A piecewise graph pads the batch after it was planned.
            q, k, v, out = (rows[: attn_metadata.num_tokens] for rows in (q, k, v, out))
        plan = attn_metadata.plans[self.shape]
        varlen_attention(q, k, v, plan, scale=self.scale, softcap=self.softcap, sinks=self.sinks, out=out)
        return output


class EncoderBackend(Backend):
    forward_includes_kv_cache_update = True  # So that vLLM adds no step that writes a cache.

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return EncoderImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return EncoderBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return bool(attn_type == AttentionType.ENCODER_ONLY)
