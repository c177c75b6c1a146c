"""Which kernels a step launches."""

import re
from itertools import pairwise

import pytest
from cases import CASES
from environment import ENGINE
from kernel_names import assert_runs_on_our_kernels, cublas, flash_attention, ours
from scenarios import decode, drafts_on_shared_prefixes

from fastbackend.compare.engine import OURS, STOCK
from fastbackend.compare.trace import graph_replays

_ALSO_EIGHT_LAUNCHES = ["qwen3", "gemma3", "w4a16", *(["phi3", "fp8-static"] if ENGINE == "vllm" else [])]


@pytest.mark.parametrize("case", CASES)
def test_runs_on_our_kernels(engines, case):
    for scenario in CASES[case].scenarios:
        kernels = engines.outcome(case, OURS, scenario).kernels
        if CASES[case].all_ours:
            assert_runs_on_our_kernels(kernels)
        attends = CASES[case].variables.get("FASTBACKEND_DISABLE") != "attention"
        assert bool(ours(kernels, "attention_kernel")) == attends and ours(kernels, "gemm_kernel")
        assert not CASES[case].weights or ours(kernels, CASES[case].weights)


@pytest.mark.parametrize("case", CASES)
def test_start_up_line(engines, case):
    (taken, left), *others = re.findall(r"fastbackend took: (.*)\. Left to stock: (.*)\.", engines.log(case))
    assert len(others) == (drafts_on_shared_prefixes in CASES[case].scenarios)  # SGLang's draft model has its own.
    print(f"{case} took: {taken}. Left: {left}")
    assert [kind for kind in CASES[case].takes if kind not in taken] == []
    assert [kind for kind in CASES[case].leaves if kind not in left] == []


@pytest.mark.parametrize("case", ["llama", *_ALSO_EIGHT_LAUNCHES])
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


@pytest.mark.stock
@pytest.mark.parametrize("case", ["llama"])
def test_stock_runs_the_kernels_that_ours_must_not(engines, case):
    """Shows that the names looked for in the other tests are the real ones, and that the plugin was off."""
    kernels = engines.outcome(case, STOCK, decode).kernels
    assert flash_attention(kernels) and cublas(kernels)
    assert not any(kernel.is_ours for kernel in kernels)
