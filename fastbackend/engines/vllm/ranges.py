"""Attention of prefix-LM models such as Gemma 3, in which the tokens of an image see each other."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata

from fastbackend.engines.vllm.backend import Backend
from fastbackend.engines.vllm.metadata import Builder, require_batch_fields


class RangesBuilder(Builder):
    def ranges(self, batch: CommonAttentionMetadata) -> Tensor | None:
        if batch.max_query_len <= 1 or not batch.causal:  # A lone query has no later key to see.
            return None
        if rows := _scheduled_ranges(batch):
            shape = batch.num_reqs, max(map(len, rows.values())), 2
            table = torch.zeros(shape, dtype=torch.int32, pin_memory=self.device.type == "cuda")
            for request, ranges in rows.items():
                table.numpy()[request, : len(ranges)] = ranges
            return table.to(self.device, non_blocking=True)
        # A full graph holds either the masked kernel or the plain one. One that verifies drafts may also be replayed
        # for the last few tokens of a prompt, so it needs the former.
        verifies = batch.max_query_len <= 1 + self.vllm_config.num_speculative_tokens
        return self._no_ranges[: batch.num_reqs] if verifies else None

    @cached_property
    def _no_ranges(self) -> Tensor:
        return torch.zeros(self.max_requests, 1, 2, dtype=torch.int32, device=self.device)


def _scheduled_ranges(batch: CommonAttentionMetadata) -> dict[int, list[tuple[int, int]]]:
    """By request, the ranges that hold two or more of this step's queries. vLLM's include their end, ours do not."""
    given = {request: ranges for request, ranges in (batch.mm_req_doc_ranges or {}).items() if ranges}
    if not given:
        return {}
    # The bound is exact within a prompt. Where it is too high, the queries are past every range anyway.
    starts, lengths = batch.query_start_loc_cpu.tolist(), batch.seq_lens_cpu_upper_bound.tolist()
    rows = {}
    for request, ranges in given.items():
        last = lengths[request] - 1
        first = lengths[request] - (starts[request + 1] - starts[request])
        if scheduled := [(begin, end + 1) for begin, end in ranges if max(begin, first) < min(end, last)]:
            rows[request] = scheduled
    return rows


class RangesBackend(Backend):
    """A class of its own, so that vLLM gives these layers their own builder and plans."""

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return RangesBuilder


def gets_ranges(call: Any, needs: Any, config: VllmConfig) -> bool:
    """Given the call of a layer's constructor and what it tells the selector, which in 0.26 is true of too many."""
    model = config.model_config
    if not needs.use_mm_prefix or getattr(model.multimodal_config, "language_model_only", False):
        return False
    # Gemma 4's layers without a window stay causal.
    return bool(_window(call)) or getattr(model.hf_text_config, "use_bidirectional_attention", None) != "vision"


def ranges_objection(call: Any, config: VllmConfig) -> str | None:
    require_batch_fields({"mm_req_doc_ranges", "query_start_loc_cpu", "seq_lens_cpu_upper_bound"})
    # In vLLM a range reaches back past the window, unless the layer clamps it as we do. It comes to the same for a
    # range that fits in the window, and the runner drops those that are longer than the model's.
    window, longest = _window(call), config.model_config.get_sliding_window()
    if window and not call.arguments.get("mm_prefix_clamp_sliding_window") and (longest is None or longest > window):
        return "an image may be longer than the window"
    return None


def _window(call: Any) -> int | None:
    own = call.arguments.get("per_layer_sliding_window")
    return own or getattr(call.arguments.get("cache_config"), "sliding_window", None)
