"""Times one GEMM case: ours beside the peers of its format."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from fastbackend.bench import gemm_peers
from fastbackend.bench.gemm_case import GemmCase
from fastbackend.bench.gemm_inputs import GemmInputs, packed_clones
from fastbackend.bench.marlin import marlin
from fastbackend.bench.measure import OURS, Contender, Result, measure
from fastbackend.bench.pool import Pool
from fastbackend.bench.timing import THOROUGH, Effort
from fastbackend.ops.linear import gated_linear, linear
from fastbackend.ops.scaled_linear import scaled_gated_linear, scaled_linear


def _ours(inputs: GemmInputs, weights: Sequence[Any]) -> Contender:
    ops = (scaled_linear, scaled_gated_linear) if inputs.scales else (linear, gated_linear)
    op: Any = ops[inputs.gated]
    x, others = inputs.x, [*(inputs.scales or ()), *([] if inputs.bias is None else [inputs.bias])]
    return Contender(lambda index: op(x, weights[index], *others, constant_weight=True), tolerance=inputs.tolerance)


def _ours_in_int4(inputs: GemmInputs) -> Contender:
    assert inputs.narrow
    weight, contender = (
        inputs.narrow.usual_int4,
        _ours(inputs, packed_clones(inputs.narrow.packed_usual_int4, inputs.count)),
    )
    return contender._replace(expected=lambda: inputs.product(weight.values()))


class Peer(NamedTuple):
    formats: tuple[str, ...]
    prepare: Callable[[GemmInputs], Contender]
    by_default: bool = True


GEMM_PEERS = {
    "cublas": Peer(("bf16", "packed"), gemm_peers.cublas),
    "cutlass": Peer(("fp8", "fp8-block"), gemm_peers.cutlass),
    "machete": Peer(("int4", "int4-zeros", "fp4"), gemm_peers.machete),
    "marlin": Peer(("int4", "int4-zeros", "fp4"), marlin, by_default=False),
    "deepgemm": Peer(("fp8-block",), gemm_peers.deepgemm, by_default=False),
    "humming": Peer(("int4", "int4-zeros", "fp4"), gemm_peers.humming),
    "plain": Peer(("packed",), lambda inputs: _ours(inputs, inputs.plain_weights)),
    "int4": Peer(("fp4",), _ours_in_int4),
}


def peers_for(weights: str, asked: Sequence[str] | None) -> Sequence[str]:
    suited = [name for name, peer in GEMM_PEERS.items() if weights in peer.formats]
    if asked is None:
        return [name for name in suited if GEMM_PEERS[name].by_default and (name != "humming" or find_spec("humming"))]
    if not set(asked) <= set(suited):
        raise ValueError(f"--peers must be among {', '.join(suited)} for {weights} weights, got {', '.join(asked)}")
    return asked


def bench_gemm(case: GemmCase, pool: Pool, peers: Sequence[str], effort: Effort = THOROUGH) -> Result:
    inputs = GemmInputs(case, pool, effort.run_us)
    makers = {OURS: partial(_ours, inputs, inputs.weights)}
    makers |= {name: partial(GEMM_PEERS[name].prepare, inputs) for name in peers}
    return Result(case.group, str(case), case.flops, inputs.traffic, measure(inputs, makers, effort))
