"""`route`, which chooses each token's experts."""

from typing import Any

import torch
from torch import Tensor

from fastbackend.ops import reference
from fastbackend.ops.library import define_op, launch

SCORINGS = "softmax", "sigmoid"


def _new_outputs(logits: Tensor, k: int, *others: Any) -> tuple[Tensor, Tensor]:
    if logits.dim() != 2:
        raise ValueError(f"logits must be [tokens, E], got {list(logits.shape)}")
    if not 1 <= k <= logits.shape[1]:
        raise ValueError(f"k must be from 1 to {logits.shape[1]}, got {k}")
    tokens = logits.shape[0]
    return logits.new_empty(tokens, k, dtype=torch.float32), logits.new_empty(tokens, k, dtype=torch.int32)


def _route(logits: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    weights, ids = _new_outputs(logits, *options)
    if not launch("route", logits, *options, weights, ids):
        for output, values in zip((weights, ids), reference.route(logits, *options), strict=True):
            output.copy_(values)
    return weights, ids


_route_op = define_op(
    "route(Tensor logits, int k, bool sigmoid, bool renormalize, Tensor? bias, int groups, int top_groups, float scale)"
    " -> (Tensor, Tensor)",
    _route,
    _new_outputs,
)


def route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The fp32 weights and int32 ids, both [tokens, k], of the best experts for `logits` [tokens, E], best first.

    A weight is the expert's score, over the sum of the chosen scores if `renormalize`, times `scale`. `bias` [E] is
    added to the scores for the choice alone. With `groups`, experts come only from the `top_groups` best.
    """
    if scoring not in SCORINGS:
        raise ValueError(f"scoring must be {' or '.join(map(repr, SCORINGS))}, got {scoring!r}")
    if (groups is None) != (top_groups is None):
        raise ValueError("top_groups must be given if, and only if, groups is")
    grouping = (1, 1) if groups is None else (groups, top_groups)
    weights, ids = _route_op(logits, k, scoring == "sigmoid", bool(renormalize), bias, *grouping, float(scale))
    return weights, ids
