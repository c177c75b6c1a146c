"""Results against Transformers in fp32. Our error is bounded by that of Transformers in bf16, and by stock's."""

import pytest
import torch
from cases import CASES, present
from checkpoints import CONFIGS, WINDOW
from environment import ENGINE
from experts_checkpoints import MIXTURES
from fp32_reference import embeddings, position_errors
from kernel_names import ours
from scenarios import (
    GROUP_PREFIXES,
    SHARED_PREFIX,
    alone_and_among_others,
    drafted_decode,
    embed,
    from_offloaded_cache,
    groups_that_share_prefixes,
    prefill,
    prefix_cache_hit,
    speculative_decode,
)

from fastbackend.compare.engine import OURS, STOCK
from fastbackend.compare.trace import graph_replays

SCORED = [(name, scenario) for name, case in CASES.items() for scenario in case.scenarios if scenario is not embed]
# The others are about a feature, not about rounding.
_WITH_STOCK = ("smollm2", "ngram", "invariant", "lora", "fp8-online", "fp8-tensors", "fp8-static", "fp8-channels")
# SGLang's default backend has no chunks for Llama4ForCausalLM.
_WITH_STOCK += ("fp8-blocks", "w4a16", *(name for name in CONFIGS if (ENGINE, name) != ("sglang", "llama4")))
_WITH_STOCK += (*(f"moe-{family}" for family in MIXTURES), "moe-fp8-blocks", "moe-fp8-channels")
_WITH_STOCK += ("gemma3-text-only", "vision-tower", "gemma3-fp8-cache", "qwen3.5-fp8-cache")
# SGLang's default backend treats images as causal.
_WITH_STOCK += ("gemma3-images",) if ENGINE == "vllm" else ("eagle-tree", "eagle-chain", "standalone")


def assert_within(factor, mine, theirs, whose, sound, experts=False):
    print(
        f"{len(mine)} positions, mean error {mine.mean():.4f} ({whose} {theirs.mean():.4f}), "
        f"worst {mine.max():.4f} ({whose} {theirs.max():.4f})"
    )
    assert theirs.mean() < sound, f"{whose} disagrees with the reference, so the bound below would be empty"
    if experts:
        # Rounding tips a few close choices of experts, on each side other ones, and those make most of the mean.
        assert mine.median() <= factor * theirs.median()
    assert mine.mean() <= (2 * factor if experts else factor) * theirs.mean()
    # A few wrong positions hardly move the mean. The worst one varies much more between sound kernels.
    assert mine.max() <= 4 * theirs.max()


def _requests(engines, case, variant, scenario):
    requests = engines.outcome(case, variant, scenario).requests
    if scenario in (prefix_cache_hit, from_offloaded_cache):
        assert min(request.cached_tokens for request in requests) > SHARED_PREFIX - 128  # only whole pages are reused
    return requests


@pytest.mark.parametrize(("case", "scenario"), SCORED)
def test_logprobs(engines, case, scenario):
    requests, reference = _requests(engines, case, OURS, scenario), engines.reference(case)
    mine, rounded = (position_errors(reference, requests, model) for model in (None, engines.rounded(case)))
    sound = 0.5 if CASES[case].fp8 else 0.2
    assert_within(CASES[case].factor, mine, rounded, "Transformers", sound, CASES[case].experts)


@pytest.mark.stock
@pytest.mark.parametrize(("case", "scenario"), [pair for pair in SCORED if pair[0] in _WITH_STOCK])
def test_as_accurate_as_stock(engines, case, scenario):
    both = [_requests(engines, case, variant, scenario) for variant in (OURS, STOCK)]
    mine, stock = (position_errors(engines.reference(case), requests) for requests in both)
    # In FP8 most of the error is the format's, which both sides share.
    factor, sound = (1.2, 1.0) if CASES[case].fp8 else (1.5, 0.2)
    assert_within(factor, mine, stock, "stock", sound, CASES[case].experts)


@pytest.mark.parametrize("case", present("embeddings", "bert", "modernbert"))
def test_embeddings(engines, case):
    prompts, vectors = zip(*engines.outcome(case, OURS, embed).requests, strict=True)
    exact = embeddings(engines.reference(case), prompts)
    found = torch.tensor(vectors), embeddings(engines.rounded(case), prompts)
    assert_within(1.5, *((vectors - exact).norm(dim=1) for vectors in found), "Transformers", 0.1)


@pytest.mark.parametrize("case", present("ngram"))
def test_speculative_decoding_in_full_graphs(engines, case):
    requests, kernels, _ = engines.outcome(case, OURS, speculative_decode)
    steps = len(ours(kernels, "attention_kernel")) / engines.reference(case).config.num_hidden_layers
    assert steps < 0.8 * max(len(request.logprobs) for request in requests), "too few drafts were accepted"
    # A piecewise graph holds no attention.
    assert sum(bool(ours(replay, "attention_kernel")) for replay in graph_replays(kernels)) > steps / 10


@pytest.mark.parametrize("case", present("smollm2", "llama", "qwen3"))
def test_shared_prefixes_decode_together_in_full_graphs(engines, case):
    """Otherwise their log-probabilities would say nothing about attention that reads a prefix once for a group."""
    requests, kernels, _ = engines.outcome(case, OURS, groups_that_share_prefixes)
    assert sum(request.cached_tokens > min(GROUP_PREFIXES) - 128 for request in requests) == 36
    steps = sum(bool(ours(replay, "attention_kernel")) for replay in graph_replays(kernels))
    longest = max(len(request.logprobs) for request in requests)
    assert longest / 2 < steps < 1.5 * longest


@pytest.mark.parametrize("case", present("draft-model", "eagle3"))
def test_drafts_are_accepted(engines, case):
    """Wrong drafts cost only speed, so the log-probabilities say nothing about the drafter."""
    acceptance = engines.outcome(case, OURS, drafted_decode).acceptance
    print(f"{acceptance:.0%} accepted")
    # With only the first of three drafts right it would be a third.
    assert acceptance > 0.4


@pytest.mark.parametrize("case", present("draft-model", "eagle3"))
def test_drafts_are_verified_in_full_graphs(engines, case):
    kernels = engines.outcome(case, OURS, drafted_decode).kernels
    assert any(ours(replay, "attention_kernel") for replay in graph_replays(kernels))


@pytest.mark.parametrize("case", present("invariant"))
def test_batch_invariance(engines, case):
    alone, *_, among_others = engines.outcome(case, OURS, alone_and_among_others).requests
    assert alone == among_others


@pytest.mark.parametrize("case", [name for name in CASES if name in CONFIGS])
@torch.inference_mode()
def test_random_weights_attend_to_few_keys(engines, case):
    """Under uniform attention, a kernel that read the wrong keys would pass."""
    tokens = engines.outcome(case, OURS, prefill).requests[0].tokens[: 2 * WINDOW]
    model = engines.reference(case)
    for weights in model(torch.tensor([tokens], device=model.device), output_attentions=True).attentions:
        assert 10 / WINDOW < weights[0, :, WINDOW:].amax(-1).mean() < 0.8
