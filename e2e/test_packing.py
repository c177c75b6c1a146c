"""Engines under FASTBACKEND_PACK=1. The other files check their log-probabilities against fp32."""

import re

import pytest
from cases import CASES, present
from environment import CASE_NAMES
from fp32_reference import position_errors
from kernel_names import ours
from scenarios import decode, prefill
from test_accuracy import assert_within

from fastbackend.compare.engine import OURS
from fastbackend.compare.trace import graph_replays

PACKED = present("packed", "packed-reload", "packed-lora")


@pytest.mark.parametrize("case", PACKED)
def test_every_untied_weight_is_packed_and_runs_so(engines, case):
    config, log = engines.reference(case).config, engines.log(case)
    [(count, plain)] = re.findall(r"Weights: packed x(\d+), from .*? to [\d.]+ .iB(.*)\.", log)
    assert int(count) == 4 * config.num_hidden_layers + (not config.tie_word_embeddings)
    assert plain == ("; plain x1 (tied to another layer)" if config.tie_word_embeddings else "")
    assert "direct read" not in log
    for scenario in CASES[case].scenarios:
        gemms = ours(engines.outcome(case, OURS, scenario).kernels, "gemm_kernel")
        share = len(ours(gemms, "Lossless")) / len(gemms)
        assert share > 0.9 if config.tie_word_embeddings else share == 1


@pytest.mark.parametrize("case", present("packed", "packed-reload"))
def test_packed_weights_run_in_graphs(engines, case):
    outcomes = (engines.outcome(case, OURS, scenario) for scenario in CASES[case].scenarios)
    assert any(ours(replay, "Lossless") for outcome in outcomes for replay in graph_replays(outcome.kernels))


@pytest.mark.parametrize("scenario", [prefill, decode])
@pytest.mark.parametrize(("case", "beside"), [("packed", "smollm2")])
def test_as_accurate_as_plain_weights(engines, case, beside, scenario):
    """The weights are the same, and only the order of the sums may differ."""
    if CASE_NAMES and not {case, beside} <= set(CASE_NAMES):
        pytest.skip(f"needs the cases {case} and {beside}")
    both = (engines.outcome(name, OURS, scenario).requests for name in (case, beside))
    assert_within(1.2, *(position_errors(engines.reference(case), requests) for requests in both), "plain", 0.2)
