"""Finds the fastest GEMM config of a case by measuring."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch

from fastbackend.bench import timing
from fastbackend.bench.gemm_case import GemmCase
from fastbackend.bench.gemm_inputs import GemmInputs, narrow_weight
from fastbackend.bench.measure import mismatch, one_line
from fastbackend.bench.pool import Pool
from fastbackend.bench.search import Trial
from fastbackend.bench.shapes import LM_HEAD, Shape
from fastbackend.ops.gemm_config import FORMATS, GemmConfig, Operands
from fastbackend.ops.linear import run_gemm
from fastbackend.ops.scaled_linear import run_scaled_gemm
from fastbackend.ops.tuning import Range

# The sizes of vLLM's CUDA graphs, thinned, and then those of its prefill chunks.
TOKENS = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192)
_LARGEST_MEMORY_BOUND = 256
_MOST_LOGITS = 1024  # the LM head sees a row for each request, not for each token

_RUN_US = 300
_FINALISTS = 3
_FINALIST_MARGIN = 1.05


def tuning_sizes(layers: Iterable[tuple[str, Shape]], tokens: Sequence[int]) -> dict[Shape, list[int]]:
    """The values of M to measure for each distinct shape of these named layers."""
    sizes: dict[Shape, set[int]] = {}
    for name, shape in layers:
        sizes.setdefault(shape, set()).update(m for m in tokens if name != LM_HEAD or m <= _MOST_LOGITS)
    return {shape: sorted(values) for shape, values in sizes.items() if values}


def operands_of(case: GemmCase, pool: Pool) -> Operands:
    if case.shape.narrow:
        return narrow_weight(case.shape, case.variant, pool).packed.layout.operands(invariant=False)
    return Operands(FORMATS[case.shape.weights], case.shape.n, case.shape.k)


def tune_case(
    case: GemmCase, configs: Sequence[GemmConfig], pool: Pool
) -> tuple[Trial[GemmConfig] | None, list[Trial[GemmConfig]]]:
    """The fastest config whose output is right, and a trial for each of `configs` in their order."""
    inputs = GemmInputs(case, pool, _RUN_US)
    out = inputs.x.new_empty(case.m, case.shape.outputs, dtype=case.variant.dtype)

    def call(config: GemmConfig, index: int) -> None:
        x, bias, gate = inputs.x, inputs.bias, inputs.gated
        if inputs.scales:
            weight = inputs.plain_weights[index]
            run_scaled_gemm(x, weight, *inputs.scales, bias, gate, True, True, out.dtype, None, out, config)
        else:
            run_gemm(x, inputs.weights[index], bias, gate, True, True, out, config)

    trials = {config: Trial(config) for config in configs}
    graphs = {}
    for config in trials:
        try:
            graphs[config] = timing.capture(partial(call, config), inputs.count)
        except (ValueError, RuntimeError) as error:
            trials[config].error = one_line(error)
    times = timing.replay_in_turn(graphs, rounds=3)
    for config, us in times.items():
        trials[config].us = us
    ranking = sorted(times, key=times.__getitem__)
    finalists = [config for config in ranking[:_FINALISTS] if times[config] <= _FINALIST_MARGIN * times[ranking[0]]]
    if len(finalists) > 1:
        final_times = timing.replay_in_turn({config: graphs[config] for config in finalists}, rounds=6)
        for config, us in final_times.items():
            trials[config].final_us = us
        ranking[: len(finalists)] = sorted(finalists, key=final_times.__getitem__)

    expected = inputs.expected()
    for config in ranking:
        out.fill_(torch.nan)
        graphs[config].replay()
        trials[config].error = mismatch(out, expected, inputs.tolerance)
        if not trials[config].error:
            return trials[config], list(trials.values())
    return None, list(trials.values())


def ranges(winners: Mapping[int, GemmConfig]) -> list[Range]:
    """The values of M that each config, measured at one M, is trusted with."""
    result = []
    for m, config in sorted(winners.items()):
        below = max((size for size in (*TOKENS, *winners) if size < m), default=0)
        if m > _LARGEST_MEMORY_BOUND:
            # Where fewer or narrower tiles would do, the cost model finds them.
            tiles = -(-m // config.tokens)
            below = max(below, min(m - 8, tiles * (config.tokens - 8)), (tiles - 1) * config.tokens)
        result.append(Range(below + 1, m, config))
    return result
