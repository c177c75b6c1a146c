"""`route`."""

import math

import pytest
import torch

import fastbackend

from .compare import assert_values
from .memory import padded_copy

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

DEEPSEEK = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
# Experts, k, whether there is a bias, and options.
MODELS = {
    "qwen3": (128, 8, False, {}),
    "qwen3.5": (512, 10, False, {}),
    "mixtral": (8, 2, False, {}),
    "olmoe": (64, 8, False, {"renormalize": False}),
    "llama4": (16, 1, False, {"scoring": "sigmoid", "renormalize": False}),
    "deepseek-v2": (160, 6, False, {"groups": 8, "top_groups": 3, "renormalize": False}),
    "deepseek-v3": (256, 8, True, DEEPSEEK),
    "kimi-k2": (384, 8, True, DEEPSEEK | {"groups": 1, "top_groups": 1}),
    "largest": (1024, 32, True, {"groups": 32, "top_groups": 5}),
    "single": (1, 1, False, {}),
}


def route_one(logits, k, bias, scoring="softmax", renormalize=True, groups=1, top_groups=1, scale=1.0):
    """In Python's floats. Its sort is stable, so ties go to the lower index."""
    total = sum(map(math.exp, logits))
    scores = [math.exp(x) / total if scoring == "softmax" else 1 / (1 + math.exp(-x)) for x in logits]
    merits = scores if bias is None else [score + extra for score, extra in zip(scores, bias, strict=True)]
    size, counted = len(logits) // groups, 1 if bias is None else 2
    ranked = sorted(range(groups), key=lambda group: -sum(sorted(merits[group * size :][:size])[-counted:]))
    allowed = [expert for expert in range(len(logits)) if expert // size in ranked[:top_groups]]
    ids = sorted(allowed, key=lambda expert: -merits[expert])[:k]
    factor = scale / sum(scores[expert] for expert in ids) if renormalize else scale
    return [scores[expert] * factor for expert in ids], ids


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_models_routing(device, model, dtype):
    count, k, biased, options = MODELS[model]
    logits = padded_copy(torch.randn(13, count).to(device, dtype), 3)
    bias = (torch.randn(count) / 8).to(device) if biased else None
    weights, ids = fastbackend.route(logits, k, bias=bias, **options)
    expected = [route_one(row, k, bias.tolist() if biased else None, **options) for row in logits.tolist()]
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert ids.tolist() == [row for _, row in expected]
    torch.testing.assert_close(weights.cpu(), torch.tensor([row for row, _ in expected]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid", "groups": 4, "top_groups": 2}], ids=["all", "groups"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_rows_that_are_not_finite_get_different_valid_experts(device, value, options):
    _, ids = fastbackend.route(torch.full((1, 8), value, device=device), 3, **options)
    assert ids.tolist() == [[0, 1, 2]]


def test_a_row_beside_one_of_nans(device):
    logits = torch.tensor([[torch.nan] * 8, [-30, -30, 0, -30, -30, math.log(3), -30, -30]], device=device)
    weights, ids = fastbackend.route(logits, 2)
    assert ids[1].tolist() == [5, 2]
    assert_values(weights[1], [0.75, 0.25], slack=1e-6)


def test_groups_count_their_two_best_and_the_bias_stays_out_of_the_weights(device):
    bias = torch.tensor([-1, -3, -1.25, -1.5, -4, -4, -4, -4], device=device)
    options = {"scoring": "sigmoid", "bias": bias, "groups": 4, "top_groups": 1}
    weights, ids = fastbackend.route(torch.zeros(1, 8, device=device), 2, **options)
    assert ids.tolist() == [[2, 3]]
    assert_values(weights, 0.5)


def test_scores_that_all_underflow_give_zeros(device):
    assert_values(fastbackend.route(torch.full((1, 8), -200.0, device=device), 2, scoring="sigmoid")[0], 0)


def test_no_tokens(device):
    assert [tuple(output.shape) for output in fastbackend.route(torch.zeros(0, 8, device=device), 2)] == [(0, 2)] * 2
