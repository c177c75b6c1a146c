"""Attention over e4m3 caches, and writing them."""

import math

import pytest
import torch

import fastbackend

from .batches import LAYOUTS, Batch
from .compare import DTYPES, assert_same_bits, assert_values, name_of
from .memory import E4M3
from .test_attention import OPTIONS, where  # noqa: F401
from .test_attention_hard_inputs import LLAMA, assert_gives, keys_cases
from .test_cache import Step

pytestmark = [pytest.mark.usefixtures("poisoned_outputs"), pytest.mark.hopper]

SCALED = {"cache_dtype": E4M3, "k_scale": 0.7, "v_scale": 2.5}


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("size", [64, 128, 256, 16, 80, 144, 208])
def test_head_sizes(where, size, dtype):  # noqa: F811
    Batch(*where, heads=(6, 2), size=size, dtype=dtype, padding=2, **SCALED).check()


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("options", OPTIONS, ids=name_of)
def test_options(where, options, size):  # noqa: F811
    Batch(*where, size=size, sinks=torch.randn(8, device=where[0]), **SCALED, **options).check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("page", "size"), [(16, 96), (64, 64), (256, 128), (32, 256)])
def test_pages_and_layouts(where, page, size, layout):  # noqa: F811
    Batch(*where, heads=(4, 2), size=size, page=page, layout=layout, cache_dtype=E4M3).check()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(
    "requests",
    [
        pytest.param([(1, 131072)], id="longest"),
        pytest.param([(1, 1500), (1, 700), (2, 100)] * 100, id="many_decodes"),
        pytest.param([(1, 2000)] * 30 + [(700, 3000), (513, 513)], id="serving_step"),
    ],
)
def test_large_batches(requests, size):
    Batch("cuda", requests, (16, 4), size, padding=130, **SCALED).check()


@pytest.mark.parametrize("factor", [1e-30, 1e-4, 1e3, 1e30])
@pytest.mark.parametrize("size", [128, 256])
def test_queries_far_outside_the_range_of_e4m3(device, size, factor):
    batch = Batch(device, [(3, 200), (70, 70)], size=size, cache_dtype=E4M3, scale=0.1 / max(factor, 1e-4))
    batch.q *= factor
    batch.check()


@pytest.mark.parametrize("page", [16, 128])
@keys_cases(17, 131072 + 17)
def test_nan_in_unused_slots_and_long_sums(device, keys, page):
    assert_gives(Batch(device, [(1, keys)], LLAMA, page=page, cache_dtype=E4M3).flatten(v=1), 1, math.log(keys))


@pytest.mark.gpu
def test_long_sum_in_one_piece():
    """Each SM has work, so nothing is split. The requests share their pages."""
    batch = Batch("cuda", [(1, 131072)], (1, 1), cache_dtype=E4M3).flatten(v=1)
    count = torch.cuda.get_device_properties().multi_processor_count
    batch.q, batch.block_table = batch.q.repeat(count, 1, 1), batch.block_table.repeat(count, 1)
    batch.query_start, batch.seq_lens = torch.arange(count + 1, device="cuda").int(), batch.seq_lens.repeat(count)
    assert_gives(batch, 1, math.log(131072))


def test_a_late_large_weight_is_not_clipped(device):
    batch = Batch(device, [(1, 1024)], LLAMA, cache_dtype=E4M3, scale=1.0).flatten(v=0)
    batch.store(k=2.5 * (batch.position == 512), v=64.0 * (batch.position == 512))
    batch.q[..., 0] = 1
    assert_gives(batch, 64 * math.exp(2.5) / (1023 + math.exp(2.5)))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("v_scale", [2.0**-4, 128.0])
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_every_value_is_widened_exactly(device, size, queries, v_scale, dtype):
    codes = torch.arange(4 * size, device=device).to(torch.uint8).view(E4M3)
    values = codes.float().nan_to_num(0).view(4, size)
    batch = Batch(device, [(queries, 300)], (4, 4), size, dtype=dtype, cache_dtype=E4M3, v_scale=v_scale)
    for label, out, _ in batch.flatten(v=values).results():
        assert_values(out, v_scale * values, label)


@pytest.mark.parametrize("queries", [1, 2])
def test_both_scales_apply(device, queries):
    batch = Batch(device, [(queries, 2)], LLAMA, cache_dtype=E4M3, scale=1.0, k_scale=0.25, v_scale=0.5).flatten(v=0)
    batch.store(k=4.0 * batch.position, v=4.0 * batch.position)
    batch.q[..., 0] = 1
    assert_gives(batch, [0, 2 * math.e / (1 + math.e)][-queries:])


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rotates", [False, True])
@pytest.mark.parametrize(
    "shape", [(12, 7, 1, 16), (37, 9, 3, 64), (19, 32, 8, 128), (9, 4, 4, 80), (11, 4, 2, 256)], ids=name_of
)
def test_writes_are_the_16_bit_ones_scaled_and_saturated(device, shape, rotates, layout, dtype):
    scales = {"k_scale": torch.tensor(0.004, device=device), "v_scale": torch.tensor([3.0], device=device)}
    stored = []
    for options in {}, scales:
        torch.manual_seed(0)
        step = Step(device, shape, dtype, layout, cache_dtype=E4M3 if options else None)
        step.skip_some()
        if rotates:
            table = torch.randn(512, shape[3], device=device)
            fastbackend.rope_write_kv(
                step.q, step.k, step.v, step.positions, table, *step.caches, step.slots, **options
            )
        else:
            fastbackend.write_kv(step.k, step.v, *step.caches, step.slots, **options)
        stored.append(step.take_stored())
    for wide, narrow, scale in zip(*stored, scales.values(), strict=True):
        assert_same_bits(narrow.float(), (wide.float() * scale.reciprocal()).clamp(-448, 448).to(E4M3).float())


def test_a_write_without_scales_saturates(device):
    step = Step(device, (1, 1, 1, 64), cache_dtype=E4M3)
    fastbackend.write_kv(step.k.fill_(1000), step.v.fill_(-torch.inf), *step.caches, step.slots)
    for stored, value in zip(step.take_stored(), (448, -448), strict=True):
        assert_values(stored.float(), value)
