"""What the attention layers share in a step: the batch as our kernel reads it, and a plan for it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbackend.engines.plans import LayerShape, Plans, empty_plans, plan_step


class Metadata(NamedTuple):
    num_tokens: int
    max_query_len: int
    query_start: Tensor
    seq_lens: Tensor
    block_table: Tensor
    plans: Plans


class Builder:
    """Owns every buffer that attention reads, at addresses that stay the same for CUDA graphs."""

    def __init__(
        self, slots: Tensor, page_size: int, shapes: Iterable[LayerShape], max_tokens: int, max_requests: int
    ) -> None:
        """`slots` is SGLang's `req_to_token`: a row for each request, with the cache slot of each of its tokens."""
        self.max_requests = max_requests
        self._page_size = page_size
        self._first_slots = slots[:, ::page_size]
        self._block_table = slots.new_zeros((max_requests, self._first_slots.shape[1]))
        self._seq_lens = slots.new_zeros(max_requests)
        self._extend_start = slots.new_zeros(max_requests + 1)
        self._decode_start = torch.arange(max_requests + 1, dtype=torch.int32, device=slots.device)
        self._plans = empty_plans(shapes, max_tokens, max_requests, slots.device)

    def copy_pages(self, batch: Any) -> None:
        """Must stay outside a CUDA graph: the overlap scheduler may rewrite `slots` as soon as a replay begins."""
        pages = -(-int(batch.seq_lens_cpu.max()) // self._page_size)
        first_slots = self._first_slots[:, :pages][batch.req_pool_indices]
        torch.floor_divide(first_slots, self._page_size, out=self._block_table[: batch.batch_size, :pages])

    def build(self, batch: Any) -> Metadata:
        """For decode this may be captured, so it reads lengths only on the GPU."""
        requests = batch.batch_size
        if batch.forward_mode.is_decode():
            tokens, longest, query_start = requests, 1, self._decode_start[: requests + 1]
        else:
            tokens, longest = sum(batch.extend_seq_lens_cpu), max(batch.extend_seq_lens_cpu)
            query_start = self._extend_start[: requests + 1]
            torch.cumsum(batch.extend_seq_lens, 0, dtype=torch.int32, out=query_start[1:])
        seq_lens = self._seq_lens[:requests].copy_(batch.seq_lens)
        block_table = self._block_table[:requests]
        plan_step(self._plans, query_start, seq_lens, block_table, self._page_size, int(tokens))
        return Metadata(int(tokens), int(longest), query_start, seq_lens, block_table, self._plans)
