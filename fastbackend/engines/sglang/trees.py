"""Turns the mask of the trees that the target verifies into a row of bits for each token, without a host sync."""

from typing import Any

import torch
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.speculative.eagle_utils import TreeMaskMode
from torch import Tensor

from fastbackend.engines.sglang.speculation import Speculation


class Trees:
    def __init__(self, speculation: Speculation, max_requests: int, device: torch.device) -> None:
        self._speculation, size = speculation, speculation.tokens
        self._squares = torch.ones(max_requests, size, size, dtype=torch.bool, device=device)
        self._nodes = torch.arange(size, device=device)
        self._bits = 1 << self._nodes
        # EAGLE fills this in place, for chains too. Left to itself, it would make a column for every cached key.
        self.mask = VerifyMask(self._squares.view(-1), TreeMaskMode.QLEN_ONLY, max_requests, speculation.is_tree)

    def copy_mask(self, batch: Any) -> None:
        """NGRAM makes a new mask each step, in which each request's rows have the cached keys before the tree's."""
        if not self._speculation.ngram:
            return
        size, mask = self._speculation.tokens, batch.spec_info.custom_mask
        widths = batch.seq_lens[: batch.batch_size, None].long() + size
        row_ends = widths.cumsum(0) * size - widths * (size - 1 - self._nodes)
        # A graph's padding lies past the mask's end.
        cells = (row_ends[..., None] + (self._nodes - size)).clamp_(max=mask.numel() - 1)
        torch.take(mask, cells, out=self._squares[: batch.batch_size])

    def rows(self, requests: int) -> Tensor | None:
        """None for chains, which are causal."""
        return (self._squares[:requests] * self._bits).sum(-1).flatten() if self._speculation.is_tree else None
