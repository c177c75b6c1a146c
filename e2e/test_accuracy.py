"""Log-probabilities against Transformers in fp32: our error may be at most 1.5 times stock's, and 1.2 in FP8."""

import pytest
import torch
from checkpoints import WINDOW
from fp8_checkpoints import FP8_CASES
from kernel_names import assert_runs_on_our_kernels, ours
from scenarios import (
    PLAIN_SCENARIOS,
    SHARED_PREFIX,
    alone_and_among_others,
    prefill,
    prefix_cache_hit,
    speculative_decode,
)
from small_engines import PLAIN_CASES, RANDOM_CASES, on_vllm

from fastbackend.compare.engine import OURS, STOCK
from fastbackend.compare.trace import graph_replays


def assert_as_accurate_as_stock(engines, case, scenario):
    mine, stock = (engines.errors(case, variant, scenario) for variant in (OURS, STOCK))
    print(
        f"{case} {scenario.__name__}: {len(mine)} positions, mean error {mine.mean():.4f} (stock {stock.mean():.4f}), "
        f"worst {mine.max():.4f} (stock {stock.max():.4f})"
    )
    # In FP8 most of the error is the format's, which both sides share.
    sound, factor = (1.0, 1.2) if case in FP8_CASES else (0.2, 1.5)
    assert stock.mean() < sound, "stock disagrees with the reference, so the bound below would be empty"
    assert mine.mean() <= factor * stock.mean()
    # A few wrong positions hardly move the mean. The worst one varies much more between sound kernels.
    assert mine.max() <= 4 * stock.max()
    assert_runs_on_our_kernels(engines.outcome(case, OURS, scenario).kernels)


@pytest.mark.parametrize("scenario", PLAIN_SCENARIOS)
@pytest.mark.parametrize("case", [*PLAIN_CASES, *FP8_CASES, *on_vllm("lora")])
def test_logprobs(engines, case, scenario):
    if scenario is prefix_cache_hit:
        for variant in OURS, STOCK:
            cached = [request.cached_tokens for request in engines.outcome(case, variant, scenario).requests]
            assert min(cached) > SHARED_PREFIX - 128  # only whole pages are reused
    assert_as_accurate_as_stock(engines, case, scenario)


@pytest.mark.parametrize("case", on_vllm("ngram"))
def test_speculative_decoding_in_full_graphs(engines, case):
    assert_as_accurate_as_stock(engines, case, speculative_decode)
    requests, kernels = engines.outcome(case, OURS, speculative_decode)
    steps = len(ours(kernels, "attention_kernel")) / engines.reference(case).config.num_hidden_layers
    assert steps < 0.8 * max(len(request.logprobs) for request in requests), "too few drafts were accepted"
    # A piecewise graph holds no attention.
    assert sum(bool(ours(replay, "attention_kernel")) for replay in graph_replays(kernels)) > steps / 10


@pytest.mark.parametrize("case", on_vllm("invariant"))
def test_batch_invariance(engines, case):
    assert_as_accurate_as_stock(engines, case, alone_and_among_others)
    alone, *_, among_others = engines.outcome(case, OURS, alone_and_among_others).requests
    assert alone == among_others


@pytest.mark.parametrize("case", RANDOM_CASES)
@torch.inference_mode()
def test_random_weights_attend_to_few_keys(engines, case):
    """Under uniform attention, a kernel that read the wrong keys would pass."""
    tokens = engines.outcome(case, STOCK, prefill).requests[0].tokens[: 2 * WINDOW]
    model = engines.reference(case)
    for weights in model(torch.tensor([tokens], device=model.device), output_attentions=True).attentions:
        assert 10 / WINDOW < weights[0, :, WINDOW:].amax(-1).mean() < 0.8
