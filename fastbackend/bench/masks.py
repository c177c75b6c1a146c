"""Which keys the queries of an attention case see. It shares nothing with the ops, whose results it checks."""

from typing import NamedTuple

import torch
from torch import Tensor

MOST_TREE_TOKENS = 64


class Pattern(NamedTuple):
    """Causal attention, unless a field says otherwise. A request has `new` queries and `total` keys."""

    window: int | None = None
    chunk: int | None = None
    span: int | None = None  # of ranges whose tokens see each other, with as many other tokens before each
    branches: int | None = None  # of each node in a tree of queries, which are numbered level by level
    encoder: bool = False

    def ranges(self, total: int) -> list[tuple[int, int]]:
        span = self.span
        return [(begin, min(begin + span, total)) for begin in range(span, total, 2 * span)] if span else []

    def ancestors(self, new: int) -> Tensor:
        """[new, new]: whether a query of the tree is the other or descends from it."""
        seen = torch.eye(new, dtype=torch.bool)
        for node in range(1, new):
            seen[node] |= seen[(node - 1) // (self.branches or 1)]
        return seen

    def bounds(self, new: int, total: int) -> tuple[Tensor, Tensor]:
        """For each query, the first key that it sees and one past the last. In a tree, as if its path were in a row."""
        places = total - new + (self.ancestors(new).sum(1) - 1 if self.branches else torch.arange(new))
        first, end = torch.zeros_like(places), places + 1
        if self.window:
            first = (end - self.window).clamp(min=0)
        if self.chunk:
            first = first.maximum(places // self.chunk * self.chunk)
        if self.span:
            end = end.where(places // self.span % 2 == 0, (places // self.span + 1) * self.span)
        if self.encoder:
            end = places + (self.window or total)
        return first, end.clamp(max=total)

    def visible(self, new: int, total: int, rows: slice, device: torch.device) -> Tensor:
        """[rows of queries, total]"""
        first, end = (bound[rows, None].to(device) for bound in self.bounds(new, total))
        places = torch.arange(total, device=device)
        if not self.branches:
            return (first <= places) & (places < end)
        ancestors, prefix = self.ancestors(new).to(device), total - new
        places[prefix:] = prefix + ancestors.sum(1) - 1
        seen = first <= places
        seen[:, prefix:] &= ancestors[rows]
        return seen
