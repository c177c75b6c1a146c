"""Which kernel stock vLLM 0.36 runs for a case on Hopper."""

from fastbackend.bench.batch import AttentionCase
from fastbackend.bench.experts_inputs import ExpertsCase
from fastbackend.bench.gemm_case import GemmCase
from fastbackend.bench.peers import stock_peer
from fastbackend.bench.sweep.draws import Work


def _gemm_peers(case: GemmCase, compiling: bool) -> list[str]:
    n, k, _, weights = shape = case.shape
    if shape.fp8:
        return ["deepgemm", "cutlass"] if compiling and weights == "fp8-block" else ["cutlass"]
    if not shape.four_bits:
        return ["cublas"]
    suits_machete = weights != "fp4" and case.variant.group_of(shape) in (64, 128, k) and n % 128 == k % 64 == 0
    others = ["humming", "marlin"] if compiling else ["marlin"]
    return ["machete", *others] if suits_machete else [*others, "machete"]


def _experts_peers(weights: str, compiling: bool) -> list[str]:
    direct = "marlin" if weights.startswith(("int4", "fp4")) else "triton"
    return ["vllm", direct] if compiling or weights == "fp8" else [direct]


def stock_peers(work: Work, compiling: bool = False) -> list[str]:
    """Stock's choice, and then what stands in if that cannot run here.

    Without `compiling`, it is stock's choice apart from DeepGEMM, Humming, FA4 and FlashInfer, which compile for
    seconds at nearly every shape.
    """
    match work:
        case GemmCase():
            return _gemm_peers(work, compiling)
        case AttentionCase():
            without_fa4 = stock_peer(work._replace(fp8=False))
            return ["fa4", without_fa4] if compiling and stock_peer(work) == "fa4" else [without_fa4]
        case ExpertsCase():
            return _experts_peers(work.weights, compiling)
    return ["vllm"]
