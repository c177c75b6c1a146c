"""Speculative decoding in SGLang. Wrong drafts cost only speed, so log-probabilities say nothing about the drafter."""

import pytest
import torch
from cases import CASES
from kernel_names import flash_attention, ours
from scenarios import drafts_on_shared_prefixes
from sglang_checkpoints import DRAFT_STEPS

from fastbackend.compare.engine import OURS, STOCK
from fastbackend.compare.trace import graph_replays

DRAFTED = [name for name, case in CASES.items() if drafts_on_shared_prefixes in case.scenarios]


@pytest.mark.stock
@pytest.mark.parametrize("case", DRAFTED)
def test_acceptance_length_is_stocks(engines, case):
    """Rounding sends the two down different texts, so the noise is that of the difference between requests."""
    outcomes = (engines.outcome(case, variant, drafts_on_shared_prefixes) for variant in (OURS, STOCK))
    mine, stock = (torch.tensor(outcome.acceptance) for outcome in outcomes)
    noise = (mine - stock).std() / len(mine) ** 0.5
    print(f"acceptance length {mine.mean():.3f} (stock {stock.mean():.3f}), standard error {noise:.3f}")
    assert stock.mean() - 1 > 8 * noise, "a drafter that is never right would be close to passing"
    assert abs(mine.mean() - stock.mean()) <= 4 * noise + 0.01


@pytest.mark.parametrize("case", DRAFTED)
def test_every_phase_is_a_full_graph_on_our_attention(engines, case):
    requests, kernels, lengths = engines.outcome(case, OURS, drafts_on_shared_prefixes)
    assert not flash_attention(kernels)
    assert sum(lengths) / len(lengths) > 1.2
    assert sum(request.cached_tokens > 1024 for request in requests) >= len(requests) / 2

    layers = engines.reference(case).config.num_hidden_layers
    draft_layers = layers if case == "standalone" else 1
    # The draft model's steps, of which the last only samples, the target's verification, and the draft model's extend.
    phases = [(DRAFT_STEPS - 1) * draft_layers, layers, draft_layers]
    calls = [count for replay in graph_replays(kernels) if (count := len(ours(replay, "attention_kernel")))]
    assert sum(calls[start : start + 3] == phases for start in range(len(calls))) > 0.9 * len(calls) / 3 > 3
