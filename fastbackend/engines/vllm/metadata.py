"""What the attention layers of one KV-cache group share in a step: the batch, and a plan for it."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

from fastbackend.engines.plans import Plans, empty_plans, plan_step

# What `Builder.build` reads of vLLM's batch.
BATCH_FIELDS = {
    *("causal", "num_reqs", "num_actual_tokens", "max_query_len"),
    *("query_start_loc", "seq_lens", "block_table_tensor"),
}


def require_batch_fields(names: set[str]) -> None:
    if missing := sorted(names - {field.name for field in fields(CommonAttentionMetadata)}):
        raise AttributeError(f"CommonAttentionMetadata has no {', '.join(missing)}")


@dataclass
class Metadata:
    num_tokens: int
    max_query_len: int
    causal: bool
    query_start: Tensor
    seq_lens: Tensor
    block_table: Tensor
    plans: Plans


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        if not isinstance(batch.causal, bool):
            raise ValueError("fastbackend's attention has one mask for all requests: set FASTBACKEND_DISABLE=attention")
        metadata = Metadata(
            num_tokens=int(batch.num_actual_tokens),
            max_query_len=int(batch.max_query_len),
            causal=batch.causal,
            query_start=batch.query_start_loc[: batch.num_reqs + 1],
            seq_lens=batch.seq_lens[: batch.num_reqs],
            block_table=batch.block_table_tensor[: batch.num_reqs],
            plans=self._plans,
        )
        self._plan(metadata, self.ranges(batch))
        return metadata

    def ranges(self, batch: CommonAttentionMetadata) -> Tensor | None:
        """`Mask.ranges` for this step."""
        return None

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """A drafter has advanced `seq_lens` in place. This may be captured in its CUDA graph."""
        self._plan(metadata)

    def _plan(self, step: Metadata, ranges: Tensor | None = None) -> None:
        pages = step.block_table, self.kv_cache_spec.block_size
        plan_step(step.plans, step.query_start, step.seq_lens, *pages, step.num_tokens, step.causal, ranges=ranges)

    @property
    def max_requests(self) -> int:
        """A CUDA graph can pad a batch past the scheduler's limits."""
        padded = self.vllm_config.compilation_config.max_cudagraph_capture_size or 0
        return int(max(self.vllm_config.scheduler_config.max_num_seqs, padded))

    @cached_property
    def _plans(self) -> Plans:
        """Made at the first step, because a drafter adds to `layer_names` after it has made the builder."""
        config = self.vllm_config
        drafts = config.scheduler_config.max_num_seqs * config.num_speculative_tokens
        tokens = max(config.scheduler_config.max_num_batched_tokens + drafts, self.max_requests)
        shapes = [config.compilation_config.static_forward_context[name].impl.shape for name in self.layer_names]
        return empty_plans(shapes, tokens, self.max_requests, self.device)
