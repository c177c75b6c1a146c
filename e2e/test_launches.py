"""Which kernels a step launches."""

from itertools import pairwise

import pytest
from kernel_names import cublas, flash_attention, ours
from scenarios import decode
from small_engines import on_vllm

from fastbackend.compare.engine import OURS, STOCK
from fastbackend.compare.trace import graph_replays


@pytest.mark.parametrize("case", ["llama", *on_vllm("fp8-static")])
def test_a_decode_layer_is_at_most_eight_launches_all_ours(engines, case):
    kernels = engines.outcome(case, OURS, decode).kernels
    steps = [replay for replay in graph_replays(kernels) if ours(replay, "attention_kernel")]
    assert steps, "no decode step ran as one CUDA graph"
    for step in steps:
        marks = [step.index(kernel) for kernel in ours(step, "attention_kernel")]
        assert len(marks) == engines.reference(case).config.num_hidden_layers
        # From one attention to the next is the end of a layer and the start of another: one of everything.
        for start, end in pairwise(marks):
            layer = step[start:end]
            assert len(layer) <= 8 and all(kernel.is_ours for kernel in layer), [kernel.name for kernel in layer]


@pytest.mark.parametrize("case", ["llama"])
def test_stock_runs_the_kernels_that_ours_must_not(engines, case):
    """Shows that the names looked for in the other tests are the real ones, and that the plugin was off."""
    kernels = engines.outcome(case, STOCK, decode).kernels
    assert flash_attention(kernels) and cublas(kernels)
    assert not any(kernel.is_ours for kernel in kernels)
