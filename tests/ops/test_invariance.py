"""With `set_batch_invariant`, a row has the same bits in any batch."""

import pytest
import torch

import fastbackend

from .batches import Batch
from .memory import E4M3
from .narrow import ONE_OF_EACH, random_weight

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

ROW_COUNTS = [1, 7, 16, 33, 64, 100, 129, 256, 500, 700, 2048]


@pytest.fixture(params=[True, False], ids=["on", "off"])
def invariant(request):
    """Each test also shows that its batches do differ with the switch off."""
    fastbackend.set_batch_invariant(request.param)
    yield request.param
    fastbackend.set_batch_invariant(False)


def all_agree(results):
    """Whether each result equals the start of the last."""
    return all(torch.equal(result, results[-1][: len(result)]) for result in results)


@pytest.mark.parametrize("op", [fastbackend.linear, fastbackend.gated_linear])
def test_linear_layers(invariant, op):
    x = torch.randn(ROW_COUNTS[-1], 14336, dtype=torch.bfloat16, device="cuda")
    weight = 0.02 * torch.randn(4096, 14336, dtype=torch.bfloat16, device="cuda")
    assert all_agree([op(x[:m], weight) for m in ROW_COUNTS]) == invariant


@pytest.mark.parametrize("form", ONE_OF_EACH, ids=str)
def test_packed_layers(invariant, form):
    x = torch.randn(ROW_COUNTS[-1], 14336, dtype=torch.bfloat16, device="cuda")
    weight, _ = random_weight("cuda", 2048, 14336, form)
    for op in fastbackend.linear, fastbackend.gated_linear:
        assert all_agree([op(x[:m], weight) for m in ROW_COUNTS]) == invariant


def test_scaled_linear(invariant):
    x, weight = (fastbackend.quantize(torch.randn(rows, 8192, device="cuda").bfloat16()) for rows in (2048, 4096))
    results = [fastbackend.scaled_linear(x.values[:m], weight.values, x.scale[:m], weight.scale) for m in ROW_COUNTS]
    assert all_agree(results) == invariant


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 64},
        {"size": 256},
        {"window": 1500, "softcap": 20.0},
        {"cache_dtype": E4M3},
        {"dtype": torch.float16},
    ],
    ids=str,
)
def test_attention_alone_among_others_and_in_chunks(invariant, options):
    queries, keys = 300, 5000
    batch = Batch("cuda", [(queries, keys), *[(1, 700)] * 40, (900, 2000)], **options)
    batch.q *= 4  # so that the softmax has to rescale
    together = batch.run()[0][:queries]

    def alone(first, end):
        lengths = torch.tensor([0, end - first, keys - queries + end], dtype=torch.int32, device="cuda")
        caches = batch.k_cache, batch.v_cache, batch.block_table[:1]
        return fastbackend.paged_attention(batch.q[first:end], *caches, lengths[:2], lengths[2:], **batch.options)

    chunked = torch.cat([alone(0, 77), alone(77, 295), alone(295, 299), alone(299, 300)])
    assert all_agree([alone(0, queries), chunked, together]) == invariant
    batch.check()


@pytest.mark.parametrize("invariant", [True], indirect=True)
@pytest.mark.parametrize("options", [{}, {"size": 80}, {"size": 256}, {"window": 5000}, {"causal": False}], ids=str)
@pytest.mark.parametrize("keys", [2048, 2100, 40000])
def test_segments_give_the_same_bits_side_by_side_and_in_turn(invariant, keys, options):
    """Alone, a request's segments go to different CTAs. In a full batch one CTA takes them in turn."""
    batch = Batch("cuda", [(100, keys), (12000, 12000)], sinks=torch.randn(8, device="cuda"), **options)
    batch.q *= 4
    caches = batch.k_cache, batch.v_cache, batch.block_table[:1]
    starts = batch.query_start.new_tensor([0, 1])
    alone = fastbackend.paged_attention(batch.q[99:100], *caches, starts, batch.seq_lens[:1], **batch.options)
    assert torch.equal(alone, batch.run()[0][99:100])
    Batch("cuda", [(1, keys), (70, keys)], **options).check()
