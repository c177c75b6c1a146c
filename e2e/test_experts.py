"""Which kernels a layer of experts launches."""

import re
from itertools import pairwise

import pytest
from cases import CASES, present
from kernel_names import ours
from scenarios import decode

from fastbackend.compare.engine import OURS, STOCK
from fastbackend.compare.trace import graph_replays

_STOCK_EXPERTS = re.compile(r"fused_moe_kernel|moe_align|moe_sum|topkGating|grouped_topk|matmul_ogs|marlin_moe")


def _stock_experts(kernels):
    return {kernel.name for kernel in kernels if not kernel.is_ours and _STOCK_EXPERTS.search(kernel.name)}


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case.experts])
def test_experts_run_on_our_kernels(engines, case):
    for scenario in CASES[case].scenarios:
        kernels = engines.outcome(case, OURS, scenario).kernels
        products = ours(kernels, "grouped_kernel")
        assert products and len(products) == 2 * len(ours(kernels, "route_kernel"))
        assert all((CASES[case].weights or "") in kernel.name for kernel in products)
        assert not _stock_experts(kernels)


@pytest.mark.parametrize("case", present("moe-qwen3", "moe-gpt-oss"))
def test_a_decode_layer_with_experts_is_at_most_eleven_launches_of_ours(engines, case):
    """Six as in a dense layer, the router's logits, and four. One more may hide a graph's padding from the experts."""
    kernels = engines.outcome(case, OURS, decode).kernels
    steps = [replay for replay in graph_replays(kernels) if ours(replay, "attention_kernel")]
    assert steps, "no decode step ran as one CUDA graph"
    for step in steps:
        for start, end in pairwise(step.index(kernel) for kernel in ours(step, "attention_kernel")):
            layer = step[start:end]
            foreign = sum(not kernel.is_ours for kernel in layer)
            assert ours(layer, "grouped_kernel") and foreign <= 1 and len(layer) - foreign <= 11, [
                k.name for k in layer
            ]


@pytest.mark.stock
@pytest.mark.parametrize("case", present("moe-qwen3"))
def test_stock_runs_the_experts_that_ours_must_not(engines, case):
    assert _stock_experts(engines.outcome(case, STOCK, decode).kernels)
