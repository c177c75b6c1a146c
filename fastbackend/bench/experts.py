"""Times a layer of experts, from its logits to its summed output: ours beside vLLM's Triton kernels."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from fastbackend.bench.experts_inputs import ExpertsCase, ExpertsInputs, Layers, LayerShape
from fastbackend.bench.measure import OURS, TOLERANCE, Contender, Result, measure
from fastbackend.bench.pool import Pool
from fastbackend.ops.experts import experts
from fastbackend.ops.reference import SCALE_BLOCK
from fastbackend.ops.route import route

# Qwen3-30B-A3B, half of Mixtral-8x7B and Qwen3.5-35B-A3B.
LAYERS = {
    LayerShape(2048, 768, 128, 8): (1, 8, 32, 256, 2048, 8192),
    LayerShape(4096, 7168, 8, 2): (1, 32, 256, 4096),
    LayerShape(2048, 512, 256, 8): (1, 32, 256, 8192),
}
TOKENS = 1, 32, 256, 4096


def experts_cases(
    layers: Sequence[str], tokens: Sequence[int] | None, weights: str, skews: Sequence[float]
) -> list[ExpertsCase]:
    shapes = dict.fromkeys(map(LayerShape.parse, layers), TOKENS) or LAYERS
    return [ExpertsCase(shape, m, weights, skew) for shape in shapes for skew in skews for m in tokens or shapes[shape]]


def _tolerance(inputs: ExpertsInputs) -> float:
    """The expected output comes from activations that were never rounded to e4m3."""
    return TOLERANCE if inputs.w13.scale is None else 0.3


def _ours(inputs: ExpertsInputs) -> Contender:
    def layer(logits: Tensor, w13: Any, w2: Any) -> Tensor:
        weights, ids = route(logits, inputs.case.shape.k)
        return experts(
            inputs.x, w13, w2, weights, ids, w13_scale=inputs.w13.scale, w2_scale=inputs.w2.scale, constant_weight=True
        )

    return Contender(inputs.timed(layer), tolerance=_tolerance(inputs))


def _triton(inputs: ExpertsInputs) -> Contender:
    from vllm.model_executor.layers.fused_moe import fused_experts, fused_topk
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    scales = partial(fp8_w8a8_moe_quant_config, inputs.w13.scale, inputs.w2.scale)
    config = None
    if inputs.case.weights == "fp8-block":
        config = scales(block_shape=[SCALE_BLOCK, SCALE_BLOCK])
    elif inputs.case.weights == "fp8":
        config = scales(per_act_token_quant=True, per_out_ch_quant=True)

    def layer(logits: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
        weights, ids, _ = fused_topk(inputs.x, logits, inputs.case.shape.k, True)
        return fused_experts(inputs.x, w13, w2, weights, ids, quant_config=config)

    return Contender(inputs.timed(layer), tolerance=_tolerance(inputs))


EXPERTS_PEERS = {"triton": _triton}


def experts_peers(weights: str, asked: Sequence[str] | None) -> Sequence[str]:
    suited = weights in ("bf16", "fp8", "fp8-block")
    if asked and not suited:
        raise ValueError(f"--peers must be empty for {weights} weights, got {', '.join(asked)}")
    return list(EXPERTS_PEERS) if asked is None and suited and find_spec("vllm") else asked or []


def bench_experts(case: ExpertsCase, pool: Pool, layers: Layers, peers: Sequence[str]) -> Result:
    inputs = ExpertsInputs(case, *layers.of(case, pool))
    makers = {OURS: partial(_ours, inputs)} | {name: partial(EXPERTS_PEERS[name], inputs) for name in peers}
    return Result(case.group, str(case), case.flops, inputs.traffic, measure(inputs, makers))
