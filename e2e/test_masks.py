"""What only the cases with chunks, images, encoders and towers have to show. `test_accuracy.py` scores their tokens."""

import pytest
import torch
from cases import CASES, present
from fp32_reference import embeddings
from kernel_names import flash_attention, ours
from scenarios import decode, embed, prefill, with_an_image
from test_accuracy import assert_within

from fastbackend.compare.engine import OURS, STOCK
from fastbackend.compare.trace import graph_replays


@pytest.mark.parametrize("case", present("llama4", "gemma3-images"))
def test_decoding_keeps_full_graphs(engines, case):
    steps = [ours(replay, "attention_kernel") for replay in graph_replays(engines.outcome(case, OURS, decode).kernels)]
    layers = engines.reference(case).config.get_text_config().num_hidden_layers
    assert sum(len(step) == layers for step in steps) > 50


_KERNELS = {
    "llama4": (decode, "ListedMask"),
    "gemma3-images": (with_an_image, "ListedMask"),
    "phi3-96": (prefill, ", 96>"),
    "gemma3-fp8-cache": (decode, "e4m3"),
    "qwen3.5-fp8-cache": (decode, "e4m3"),
}


@pytest.mark.parametrize("case", present(*_KERNELS))
def test_the_kernel_made_for_the_case_runs(engines, case):
    scenario, name = _KERNELS[case]
    assert ours(ours(engines.outcome(case, OURS, scenario).kernels, "attention_kernel"), name)


@pytest.mark.parametrize("case", present("gemma3-images", "vision-tower", "bert", "modernbert"))
def test_no_stock_attention_runs(engines, case):
    """These have GEMMs or convolutions of stock's, so `test_launches.py` does not look."""
    for scenario in CASES[case].scenarios:
        kernels = engines.outcome(case, OURS, scenario).kernels
        assert ours(kernels, "attention_kernel") and not flash_attention(kernels)
        assert not [kernel.name for kernel in kernels if "unified_attention" in kernel.name]


@pytest.mark.stock
@pytest.mark.parametrize("case", present("bert", "modernbert"))
def test_embeddings_are_as_accurate_as_stock(engines, case):
    errors = []
    for variant in OURS, STOCK:
        prompts, vectors = zip(*engines.outcome(case, variant, embed).requests, strict=True)
        errors.append((torch.tensor(vectors) - embeddings(engines.reference(case), prompts)).norm(dim=1))
    assert_within(1.5, *errors, "stock", 0.1)
