"""The attention backend: what it supports, and how one layer runs."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from vllm.platforms import current_platform
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from fastbackend import paged_attention, write_kv
from fastbackend.engines.plans import LayerShape
from fastbackend.engines.support import chip_objection
from fastbackend.engines.vllm.metadata import Builder, Metadata
from fastbackend.engines.vllm.versions import CacheLayout
from fastbackend.ops.chips import max_head_size

E4M3_CACHES = ("fp8", "fp8_e4m3")


class Backend(CacheLayout, AttentionBackend):
    supported_kv_cache_dtypes = ("auto", "float16", "bfloat16", *E4M3_CACHES)
    # Drafters and shared-KV layers rely on the write being a step of its own.
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks this up in its enum of backends.

    @staticmethod
    def get_impl_cls() -> type["Impl"]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int]:
        return [2**power for power in range(4, 13)]  # vLLM cuts any other multiple of 16 into one of these.

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, max_head_size(tuple(current_platform.get_device_capability())) + 1, 8))

    @classmethod
    def supports_compute_capability(cls, capability: tuple[int, int]) -> bool:
        return chip_objection((capability[0], capability[1])) is None

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True


class Impl(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None:
            raise ValueError("fastbackend's attention has no ALiBi")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.softcap = logits_soft_cap or None
        self.sinks = sinks
        self.shape = LayerShape(num_heads, num_kv_heads, head_size, sliding_window)

    def cache_scales(self, layer: Any) -> dict[str, Any]:
        """A checkpoint may hold scales even though the cache is not quantized."""
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self.kv_cache_dtype in E4M3_CACHES else {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        write_kv(key, value, *split_cache(kv_cache), slot_mapping, **self.cache_scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # Memory profiling, or the capture of the graphs between attention layers.
            if output_block_scale is not None:
                output_block_scale.fill_(1)
            return output.zero_()
        step, rows, scales = attn_metadata, output, output_block_scale
        if query.shape[0] != step.num_tokens:  # A piecewise graph pads the batch after it was planned.
            query, rows = query[: step.num_tokens], output[: step.num_tokens]
            scales = None if scales is None else scales[: step.num_tokens]
        paged_attention(
            query,
            *split_cache(kv_cache),
            step.block_table,
            step.query_start,
            step.seq_lens,
            causal=step.causal,
            scale=self.scale,
            window=self.shape.window,
            softcap=self.softcap,
            sinks=self.sinks,
            plan=step.plans[self.shape],
            out=rows,
            max_query_len=step.max_query_len,
            out_scale=output_scale,
            out_block=False if scales is None else scales,
            **self.cache_scales(layer),
        )
        return output


# Weak, because vLLM profiles with a temporary cache and counts on getting its memory back.
_halves = WeakIdKeyDictionary()


def split_cache(kv_cache: Tensor) -> tuple[Tensor, Tensor]:
    """vLLM's [pages, kv_heads, page_size, 2D] as views of keys and values, each [pages, page_size, kv_heads, D]."""
    halves = _halves.get(kv_cache)
    if halves is None:
        # Without `detach` a view could hold its base alive, and with it this entry.
        by_token = kv_cache.detach().transpose(1, 2)
        if by_token.dtype == torch.uint8:
            by_token = by_token.view(torch.float8_e4m3fn)
        halves = _halves[kv_cache] = tuple(map(canonicalize_singleton_dim_strides, torch.chunk(by_token, 2, dim=-1)))
    return halves
