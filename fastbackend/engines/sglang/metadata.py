"""What the attention layers share in a step: the batch as our kernel reads it, and a plan for it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fastbackend.engines.plans import LayerShape, Plans, empty_plans, plan_step
from fastbackend.engines.sglang.speculation import Speculation

if TYPE_CHECKING:
    from fastbackend.engines.sglang.trees import Trees


class Metadata(NamedTuple):
    num_tokens: int
    max_query_len: int
    query_start: Tensor
    seq_lens: Tensor
    block_table: Tensor
    plans: Plans


class PageTable:
    def __init__(self, slots: Tensor, page_size: int, max_requests: int) -> None:
        """`slots` is SGLang's `req_to_token`: a row for each request, with the cache slot of each of its tokens."""
        self._page_size = page_size
        self._first_slots = slots[:, ::page_size]
        self.rows = slots.new_zeros((max_requests, self._first_slots.shape[1]))

    def copy(self, batch: Any, longest: int | None = None) -> None:
        """Must stay outside a CUDA graph: the overlap scheduler may rewrite `slots` as soon as a replay begins."""
        pages = None if longest is None else -(-longest // self._page_size)
        first_slots = self._first_slots[:, :pages][batch.req_pool_indices[: batch.batch_size]]
        torch.floor_divide(first_slots, self._page_size, out=self.rows[: batch.batch_size, :pages])


class Builder:
    """Owns every buffer that attention reads, at addresses that stay the same for CUDA graphs."""

    def __init__(
        self,
        slots: Tensor,
        page_size: int,
        shapes: Iterable[LayerShape],
        max_tokens: int,
        max_requests: int,
        speculation: Speculation | None,
    ) -> None:
        self.max_requests = max_requests
        self._page_size = page_size
        self._pages = PageTable(slots, page_size, max_requests)
        self._seq_lens = slots.new_zeros(max_requests)
        self._extend_start = slots.new_zeros(max_requests + 1)
        self._decode_start = torch.arange(max_requests + 1, dtype=torch.int32, device=slots.device)
        self._drafted = speculation.tokens if speculation else 0
        self._drafted_start = self._decode_start * self._drafted
        self._plans = empty_plans(shapes, max(max_tokens, max_requests * self._drafted), max_requests, slots.device)
        self.trees: Trees | None = None
        if speculation:
            from fastbackend.engines.sglang import trees

            self.trees = trees.Trees(speculation, max_requests, slots.device)

    def copy_inputs(self, batch: Any) -> None:
        """Takes what a graph cannot read where SGLang keeps it."""
        # How many drafts were accepted, and so each length, is known only on the GPU.
        self._pages.copy(batch, None if self._drafted else int(batch.seq_lens_cpu.max()))
        if self.trees and batch.forward_mode.is_target_verify():
            self.trees.copy_mask(batch)

    def build(self, batch: Any, ranges: Tensor | None = None) -> Metadata:
        """For all but prefills this may be captured, so it reads lengths only on the GPU."""
        requests, mode = batch.batch_size, batch.forward_mode
        if mode.is_decode():
            tokens, longest, query_start = requests, 1, self._decode_start[: requests + 1]
        elif mode.is_target_verify() or mode.is_draft_extend_v2():
            tokens, longest, query_start = requests * self._drafted, self._drafted, self._drafted_start[: requests + 1]
        else:
            tokens, longest = sum(batch.extend_seq_lens_cpu), max(batch.extend_seq_lens_cpu)
            query_start = self._extend_start[: requests + 1]
            torch.cumsum(batch.extend_seq_lens, 0, dtype=torch.int32, out=query_start[1:])
        seq_lens, tree = self._seq_lens[:requests], None
        if self.trees and mode.is_target_verify():  # Only here do SGLang's lengths leave out the new tokens.
            torch.add(batch.seq_lens, self._drafted, out=seq_lens)
            tree = self.trees.rows(requests)
        else:
            seq_lens.copy_(batch.seq_lens)
        table = self._pages.rows[:requests]
        plan_step(self._plans, query_start, seq_lens, table, self._page_size, int(tokens), ranges=ranges, tree=tree)
        return Metadata(int(tokens), int(longest), query_start, seq_lens, table, self._plans)
