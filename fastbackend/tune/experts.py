"""Finds the fastest config of a layer of experts by measuring."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from fastbackend import PackedWeight, route
from fastbackend.bench.experts_inputs import ExpertsInputs, Stack
from fastbackend.bench.measure import mismatch
from fastbackend.bench.search import Trial, descend
from fastbackend.ops import experts_config
from fastbackend.ops.experts import op_arguments, operands_of, run_experts
from fastbackend.ops.experts_config import ExpertsConfig
from fastbackend.ops.gemm_config import Kind, Operands
from fastbackend.ops.tuning import Range
from fastbackend.tune.tuner import TOKENS

# A few tokens reach only a few experts, and want other tiles than eight do.
EXPERTS_TOKENS = (1, 2, 4, *TOKENS)
# Real routing is uneven, and even routing would favour tiles that only just hold the average load.
SKEW = 0.5
_LARGEST_MEMORY_BOUND = 256


def _operands(stack: Stack) -> Operands:
    weight = stack.copies[0]
    kind = weight.layout.kind if isinstance(weight, PackedWeight) and not weight.is_plain else Kind.SIXTEEN_BITS
    _, n, k = weight.shape
    return operands_of(kind, n, k, None if stack.scale is None else stack.scale.shape)


def tune_experts(
    inputs: ExpertsInputs, sm_count: int, most: int
) -> tuple[Trial[ExpertsConfig] | None, list[Trial[ExpertsConfig]]]:
    """The fastest config whose output is right, and the trials, of which the first is the untuned choice.

    The tile's width comes first, and then each product's launch. A step measures at most `most` configs.
    """
    shape, up, down = inputs.case.shape, _operands(inputs.w13), _operands(inputs.w2)
    tokens = inputs.case.tokens
    unsorted = experts_config.skips_sort(tokens, shape.k, shape.experts, shape.experts, up, down)
    choose = partial(experts_config.choose, tokens * shape.k, shape.experts, up, down, sm_count, unsorted=unsorted)

    def call(config: ExpertsConfig, index: int) -> Tensor:
        def layer(logits: Tensor, w13: Tensor | PackedWeight, w2: Tensor | PackedWeight) -> Tensor:
            scales = inputs.w13.scale, inputs.w2.scale
            arguments = op_arguments(inputs.x, w13, w2, *route(logits, shape.k), "silu", *scales, constant_weight=True)
            return partial(run_experts, config=config)(*arguments)

        output: Tensor = inputs.timed(layer)(index)
        return output

    def widths(best: ExpertsConfig) -> Iterator[ExpertsConfig]:
        near = (width for width in experts_config.widths(up, down) if 1 / 4 <= width / best.tokens <= 4)
        return map(choose, sorted(near, key=lambda width: max(width / best.tokens, best.tokens / width)))

    def up_launches(best: ExpertsConfig) -> Iterator[ExpertsConfig]:
        for rows, ctas, half_sm in experts_config.launches(up, best.tokens, sm_count):
            yield best._replace(up_rows=rows, up_ctas=ctas, up_half_sm=half_sm)

    def down_launches(best: ExpertsConfig) -> Iterator[ExpertsConfig]:
        for rows, ctas, half_sm in experts_config.launches(down, best.tokens, sm_count):
            yield best._replace(down_rows=rows, down_ctas=ctas, down_half_sm=half_sm)

    expected, first = inputs.expected(), list[Tensor]()

    def check(output: Tensor) -> str | None:
        if error := mismatch(output, expected, inputs.tolerance):
            return error
        first[:] = first or [output.clone()]
        return None if torch.equal(output, first[0]) else "its output has other bits than the first config's"

    steps = [
        lambda best, step=step: islice((config for config in step(best) if config != best), most - 1)
        for step in (widths, up_launches, down_launches)
    ]
    return descend(choose(), steps, call, inputs.count, check)


def pair_ranges(winners: Mapping[int, ExpertsConfig], k: int) -> list[Range]:
    """The numbers of pairs that each config, measured at one number of tokens, is trusted with."""
    result = []
    for m, config in sorted(winners.items()):
        below = max((size for size in (*EXPERTS_TOKENS, *winners) if size < m), default=0)
        if m > _LARGEST_MEMORY_BOUND:
            below = max(below, m * 3 // 4)
        result.append(Range(below * k + 1, m * k, config))
    return result
