"""Attention in the decode steps of a draft model, which SGLang prepares together and captures in one graph."""

from copy import copy
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor

from fastbackend.engines.plans import empty_plans, plan_step
from fastbackend.engines.sglang.backend import Backend
from fastbackend.engines.sglang.metadata import Metadata, PageTable
from fastbackend.engines.sglang.speculation import Speculation
from fastbackend.engines.sglang.versions import BackendTraits


class DraftSteps(BackendTraits, AttentionBackend):
    """Each branch of a tree decodes as a request of its own, and the plan reads their common prefix once."""

    needs_cpu_seq_lens = False

    def __init__(self, backend: Backend, speculation: Speculation) -> None:
        super().__init__()
        self.token_to_kv_pool, self.req_to_token_pool = backend.token_to_kv_pool, backend.req_to_token_pool
        self._backend, self._speculation = backend, speculation
        # SGLang hands the model one of these in each step. The last step only samples.
        self.attn_backends = [copy(backend) for _ in range(speculation.steps - 1)]
        self._allocate(len(self.req_to_token_pool.req_to_token))

    def _allocate(self, max_requests: int) -> None:
        slots, page_size = self.req_to_token_pool.req_to_token, self._backend.page_size
        rows = max_requests * self._speculation.branches
        self._pages = PageTable(slots, page_size, max_requests)
        self._branches = _Branches(self._pages.rows, page_size, self._speculation)
        self._query_start = torch.arange(rows + 1, dtype=torch.int32, device=slots.device)
        self._new_keys = torch.arange(1, self._speculation.steps, device=slots.device)[:, None, None]
        self._seq_lens = slots.new_zeros(len(self.attn_backends), max_requests, self._speculation.branches)
        self._plans = [empty_plans(self._backend.shapes.values(), rows, rows, slots.device) for _ in self.attn_backends]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        if max_bs > len(self._pages.rows):
            self._allocate(max_bs)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self._pages.copy(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        requests, branches = forward_batch.batch_size, self._speculation.branches
        cached, table = forward_batch.seq_lens, self._pages.rows[:requests]
        if branches > 1:
            caches = [cache for layer in self._backend.shapes for cache in self._backend.caches(layer)]
            table = self._branches.fork(table, cached, caches)
        rows, seq_lens = requests * branches, self._seq_lens[:, :requests]
        torch.add(cached[:, None].expand(-1, branches), self._new_keys, out=seq_lens)
        query_start = self._query_start[: rows + 1]
        for step, lengths, plans in zip(self.attn_backends, seq_lens.flatten(1), self._plans, strict=True):
            plan_step(plans, query_start, lengths, table, self._backend.page_size, rows)
            step.forward_metadata = Metadata(rows, 1, query_start, lengths, table, plans)


class _Branches:
    """From a request's last, partly filled page on, SGLang gives each branch in turn the pages that its steps need."""

    def __init__(self, pages: Tensor, page_size: int, speculation: Speculation) -> None:
        self._page_size = page_size
        self._table = pages.new_zeros(len(pages), speculation.branches, pages.shape[1])
        needed = (torch.arange(page_size) + speculation.steps + page_size - 1) // page_size
        firsts = needed[:, None] * torch.arange(speculation.branches)
        # By the keys in that last page, how far behind it each branch's pages are: [page size, branches, pages].
        self._offsets = (firsts[..., None] + torch.arange(int(needed.max()))).to(pages.device)

    def fork(self, pages: Tensor, cached: Tensor, caches: list[Tensor]) -> Tensor:
        """Starts each branch on a copy of its request's last page, and returns a row of pages for each branch."""
        table = self._table[: len(pages)].copy_(pages[:, None])
        columns = self._offsets[cached % self._page_size] + (cached // self._page_size).view(-1, 1, 1)
        own = table.gather(2, columns.clamp_(max=table.shape[2] - 1))
        table.scatter_(2, columns[:, :1].expand_as(own), own)
        firsts = own[:, :, 0].long()
        for cache in caches:
            words = cache.flatten(1).view(torch.int64)
            words[firsts[:, 1:]] = words[firsts[:, :1]]
        return table.flatten(0, 1)
