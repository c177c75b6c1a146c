"""Times a layer of experts, from its logits to its summed output: ours beside vLLM's."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from fastbackend.bench import timing
from fastbackend.bench.experts_inputs import ExpertsCase, ExpertsInputs, Layers, LayerShape
from fastbackend.bench.experts_triton import triton, tuned_triton
from fastbackend.bench.experts_vllm import vllm_layer
from fastbackend.bench.measure import OURS, Contender, Result, measure
from fastbackend.bench.pool import Pool
from fastbackend.ops.experts import experts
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


def _ours(inputs: ExpertsInputs) -> Contender:
    def layer(logits: Tensor, w13: Any, w2: Any) -> Tensor:
        weights, ids = route(logits, inputs.case.shape.k)
        return experts(
            inputs.x, w13, w2, weights, ids, w13_scale=inputs.w13.scale, w2_scale=inputs.w2.scale, constant_weight=True
        )

    return Contender(inputs.timed(layer), tolerance=inputs.tolerance)


EXPERTS_PEERS: dict[str, Callable[[ExpertsInputs], Contender]] = {
    "vllm": vllm_layer,
    "triton": triton,
    "tuned": tuned_triton,
    "marlin": partial(vllm_layer, backend="marlin"),
}


def experts_peers(weights: str, asked: Sequence[str] | None) -> Sequence[str]:
    suited = ["vllm", "triton" if weights == "packed" else "marlin"]
    if weights in ("bf16", "fp8", "fp8-block"):
        suited = ["vllm", "triton", "tuned"]
    if asked is None:
        return [name for name in suited if name not in ("tuned", "marlin")] if find_spec("vllm") else []
    if not set(asked) <= set(suited):
        raise ValueError(f"--peers must be among {', '.join(suited)} for {weights} weights, got {', '.join(asked)}")
    return asked


def bench_experts(
    case: ExpertsCase, pool: Pool, layers: Layers, peers: Sequence[str], effort: timing.Effort = timing.THOROUGH
) -> Result:
    inputs = ExpertsInputs(case, *layers.of(case, pool), effort.run_us)
    makers = {OURS: partial(_ours, inputs)} | {name: partial(EXPERTS_PEERS[name], inputs) for name in peers}
    return Result(case.group, str(case), case.flops, inputs.traffic, measure(inputs, makers, effort))
