"""vLLM's Triton kernels for a layer of experts: with the config that vLLM picks, and with the best that we find."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from fastbackend.bench.experts_inputs import ExpertsInputs
from fastbackend.bench.measure import Contender, mismatch
from fastbackend.bench.search import descend
from fastbackend.ops.reference import SCALE_BLOCK

Config = tuple[tuple[str, int], ...]  # the items of vLLM's dict

_SETTINGS = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
    "GROUP_SIZE_M": (1, 16, 32, 64),
}


def _block_shape(inputs: ExpertsInputs) -> list[int] | None:
    return [SCALE_BLOCK, SCALE_BLOCK] if inputs.case.weights == "fp8-block" else None


def _layer(inputs: ExpertsInputs) -> Callable[[Tensor, Any, Any], Tensor]:
    from vllm.model_executor.layers.fused_moe import fused_experts, fused_topk
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    scales = partial(fp8_w8a8_moe_quant_config, inputs.w13.scale, inputs.w2.scale)
    config = None
    if inputs.case.weights == "fp8-block":
        config = scales(block_shape=_block_shape(inputs))
    elif inputs.case.weights == "fp8":
        config = scales(per_act_token_quant=True, per_out_ch_quant=True)

    def layer(logits: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
        weights, ids, _ = fused_topk(inputs.x, logits, inputs.case.shape.k, True)
        return fused_experts(inputs.x, w13, w2, weights, ids, quant_config=config)

    return layer


def triton(inputs: ExpertsInputs) -> Contender:
    layer = _layer(inputs)
    if inputs.case.weights != "packed":
        return Contender(inputs.timed(layer), tolerance=inputs.tolerance)
    plain = {weight: weight.unpack() for stack in (inputs.w13, inputs.w2) for weight in stack.copies}
    return Contender(inputs.timed(lambda logits, w13, w2: layer(logits, plain[w13], plain[w2])))


def _neighbours(name: str, config: Config) -> Iterator[Config]:
    """The next value of one setting in each direction. Each takes seconds to compile."""
    settings = dict(config)
    now = settings.get(name, 0)
    below, above = [value for value in _SETTINGS[name] if value < now], [v for v in _SETTINGS[name] if v > now]
    return (tuple((settings | {name: value}).items()) for value in (*below[-1:], *above[:1]))


def tuned_triton(inputs: ExpertsInputs) -> Contender:
    from vllm.model_executor.layers.fused_moe import override_config
    from vllm.model_executor.layers.fused_moe.fused_moe import try_get_optimal_moe_config

    case, timed, expected = inputs.case, inputs.timed(_layer(inputs)), inputs.expected()

    def call(config: Config, index: int) -> Tensor:
        # Closed by hand, since vLLM would keep the override after an exception, for the other peers too.
        stack = ExitStack()
        stack.enter_context(override_config(dict(config)))
        try:
            output: Tensor = timed(index)
            return output
        finally:
            stack.close()

    shapes = inputs.w13.copies[0].shape, inputs.w2.copies[0].shape
    dtype = None if inputs.w13.scale is None else "fp8_w8a8"
    start = try_get_optimal_moe_config(*shapes, case.shape.k, dtype, case.tokens, block_shape=_block_shape(inputs))
    # The tile's sizes get a second turn, once the rest has changed around them.
    steps = [partial(_neighbours, name) for name in (*_SETTINGS, "BLOCK_SIZE_M", "BLOCK_SIZE_N")]
    check = partial(mismatch, expected=expected, tolerance=inputs.tolerance)
    winner, trials = descend(tuple(start.items()), steps, call, inputs.count, check)
    if winner is None:
        raise RuntimeError(trials[0].error)
    return Contender(partial(call, winner.config), tolerance=inputs.tolerance)
