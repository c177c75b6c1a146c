"""`pack_weight`, `pack_int4` and `pack_fp4`: every value comes back, from `unpack` and through the GEMM."""

import pytest
import torch

import fastbackend
from fastbackend.ops.packed import layout

from .compare import DTYPES, Expected, assert_same_bits, assert_values, name_of
from .graphs import capture
from .memory import E4M3, padded_copy
from .narrow import (
    FORMATS,
    FP4,
    INT4,
    ONE_OF_EACH,
    fp4_matrix,
    int4_matrix,
    lossless_matrix,
    random_codes,
    random_weight,
)

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("poisoned_outputs")]

# The smallest normal scale, a huge one, a subnormal one, zero, and negative ones.
EXTREME_SCALES = {
    torch.bfloat16: [2.0**-126, 1.99 * 2.0**121, 3 * 2.0**-133, 0, -0.0, -0.3, -(2.0**100), -(2.0**-100)],
    torch.float16: [2.0**-14, 4094, 3 * 2.0**-24, 0, -0.0, -0.3, -4000, -(2.0**-24)],
}


def multiplied_out(weight):
    """The matrix as the GEMM sees it. A value that is not finite spoils the rest of its row."""
    return fastbackend.linear(torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device), weight).T


def assert_stands_for(weight, exact, slack=0.0):
    """Within a rounding, which for a subnormal result is a whole step."""
    __tracebackhide__ = True
    info = torch.finfo(weight.dtype)
    for label, got in ("unpack [N, K]", weight.unpack()), ("GEMM [N, K]", multiplied_out(weight)):
        expected = Expected(exact, exact.to(weight.dtype))
        expected.bound = (0.51 * exact.abs() + info.tiny) * info.eps + slack
        expected.check(got, label)


def bit_patterns(device):
    return torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16)


def test_every_pattern_among_its_like(device):
    weight = bit_patterns(device).view(512, 128)
    packed = fastbackend.pack_weight(weight)
    assert not packed.is_plain
    assert_same_bits(packed.unpack(), weight)
    expected = weight.masked_fill(~weight.isfinite(), torch.nan)
    torch.testing.assert_close(multiplied_out(packed), expected, rtol=0, atol=0, equal_nan=True)


def test_every_pattern_alone_in_a_normal_row(device):
    """Most are escapes there, in every place of a granule. The CPU takes a sample of each high byte."""
    patterns = bit_patterns(device)[:: 61 if device == "cpu" else 1]
    weight, rows = lossless_matrix(device, len(patterns), 512, "none"), torch.arange(len(patterns), device=device)
    columns = torch.randint_like(rows, 512)
    weight.view(torch.int16)[rows, columns] = patterns.view(torch.int16)
    packed = fastbackend.pack_weight(weight)
    assert not packed.is_plain
    assert_same_bits(packed.unpack(), weight)
    expected = weight.masked_fill(~patterns.isfinite()[:, None], torch.nan)
    expected[rows, columns] = patterns
    torch.testing.assert_close(multiplied_out(packed), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("count", [1, 3, 4, 5, 32, 33, 200, 448])
def test_escapes_that_share_a_granule(device, count):
    """They also share lanes and registers. Two more granules follow with as many, so that their lists adjoin."""
    weight = lossless_matrix(device, 1024, 1024 if count > 33 else 128, "none")
    for granule in weight[8:16, :64], weight[8:16, 64:128], weight[-8:, -64:]:
        places = torch.randperm(8 * 56, device=device)[:count]
        granule[places // 56, 8 + places % 56] *= 2.0**-50
    packed = fastbackend.pack_weight(weight)
    assert not packed.is_plain
    assert_same_bits(packed.unpack(), weight)
    assert_same_bits(multiplied_out(packed), weight)


HARD = {
    "shuffled patterns": (lambda w: bit_patterns(w.device)[torch.randperm(2**16)].view_as(w), True),
    "half zeros": (lambda w: w * (torch.rand_like(w) < 0.5), True),
    "one zero in 100": (lambda w: w * (torch.rand_like(w.float()) > 0.01), True),
    "all zeros": (torch.zeros_like, False),
    "rows of zeros": (lambda w: w.index_fill(0, torch.arange(100, 256, device=w.device), 0), False),
    "one huge value": (lambda w: w.put(w.new_tensor([7]).long(), w.new_tensor([2.0**100])), False),
    "rows of any size": (lambda w: w * 2 ** torch.linspace(-100, 100, 256).round().to(w)[:, None], False),
}


@pytest.mark.parametrize(("change", "is_plain"), HARD.values(), ids=HARD)
def test_unusual_matrices_keep_their_bits_and_only_bad_ones_stay_plain(device, change, is_plain):
    weight = change(torch.randn(256, 256, device=device).bfloat16())
    packed, kept = fastbackend.pack_weight(weight), weight.clone()
    weight.fill_(1)
    assert packed.is_plain == is_plain
    assert_same_bits(packed.unpack(), kept)
    finite = kept.isfinite().all(1)
    assert torch.equal(multiplied_out(packed)[finite], kept[finite])


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_random_weights_come_back(device, form):
    k = 520 + -520 % form.k_multiple
    weight, exact = random_weight(device, 203, k, form)
    assert (weight.shape, weight.dtype, weight.device.type) == ((203, k), form.dtype, device)
    assert_stands_for(weight, exact)


@pytest.mark.parametrize(("form", "bits"), list(zip(ONE_OF_EACH, [12.3, 4.2, 5.1, 4.6], strict=True)), ids=str)
def test_size(form, bits):
    assert bits - 0.2 < 8 * random_weight("cpu", 64, 2048, form)[0].nbytes / (64 * 2048) < bits + 0.1


@pytest.mark.parametrize("form", ONE_OF_EACH, ids=str)
def test_packing_in_chunks(device, form, monkeypatch):
    monkeypatch.setattr(layout, "_CHUNK", 3 * 8 * 256)
    assert_stands_for(*random_weight(device, 203, 256, form))


def test_inputs_may_have_any_strides(device):
    weight, codes = lossless_matrix(device, 72, 128, "spread"), random_codes(device, 72, 128)
    scales, zeros = torch.rand(72, 4, device=device).bfloat16(), random_codes(device, 72, 4)
    for restride in lambda tensor: tensor.T.contiguous().T, lambda tensor: padded_copy(tensor, gap=3):
        assert_same_bits(fastbackend.pack_weight(restride(weight)).unpack(), weight)
        parts = codes, scales, zeros
        assert_stands_for(fastbackend.pack_int4(*map(restride, parts)), int4_matrix(*parts))
        assert_stands_for(fastbackend.pack_fp4(restride(codes), restride(zeros + 120)), fp4_matrix(codes, zeros + 120))


@pytest.mark.parametrize("first", ["none", "clustered", "plain"])
def test_repacking_keeps_the_addresses_and_leaves_nothing_of_the_old(device, first):
    weight = lossless_matrix(device, 203, 1000, first)
    packed = fastbackend.pack_weight(weight.relu() if first == "plain" else weight)
    assert packed.is_plain == (first == "plain")
    addresses = packed.data.data_ptr(), packed.extra.data_ptr()
    for escapes in "spread", "clustered", "none":
        weight = lossless_matrix(device, 203, 1000, escapes)
        assert fastbackend.pack_weight(weight, out=packed) is packed
        assert (packed.data.data_ptr(), packed.extra.data_ptr()) == addresses
        assert_same_bits(multiplied_out(packed), weight)


def test_a_repack_that_does_not_fit_changes_nothing(device):
    weight = lossless_matrix(device, 203, 1000, "clustered")
    packed = fastbackend.pack_weight(weight)
    with pytest.raises(ValueError, match="weight does not fit in out"):
        fastbackend.pack_weight(weight.relu(), out=packed)
    assert_same_bits(packed.unpack(), weight)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 300])
def test_a_captured_graph_follows_a_repack(m):
    """The width needs padding, and the second weight has escapes where the first has none."""
    x = torch.eye(1, 1000, dtype=torch.bfloat16, device="cuda").repeat(m, 1)
    weight = x.new_ones(2 * 200, 1000)
    weight[200:] = 2
    packed = fastbackend.pack_weight(weight, gated=True)
    graph, out = capture(lambda: fastbackend.gated_linear(x, packed, constant_weight=True))
    graph.replay()
    assert_values(out, 1.462)
    weight[:200], weight[200:], weight[200:208, 0] = 3, 1, 0
    fastbackend.pack_weight(weight, gated=True, out=packed)
    graph.replay()
    assert_values(out, [0] * 8 + [2.858] * 192)


def all_codes(device, n, k):
    return (torch.arange(n, device=device)[:, None] + torch.arange(k, device=device)).remainder(16).byte()


@pytest.mark.parametrize("form", [form for form in INT4 if form.detail in (32, 128)], ids=str)
def test_extreme_int4_scales(device, form):
    """Each scale has rows of its own, with every zero point. The last rows mix scales of very different sizes."""
    sizes = torch.tensor(EXTREME_SCALES[form.dtype], dtype=torch.float64, device=device).repeat_interleave(17)
    far = 2.0 ** (40 if form.dtype == torch.bfloat16 else 11)
    mixed = sizes.new_tensor([1.3 * far, 1.7 / far, 0, -1.1]).repeat(17, 1)
    scales = torch.cat([sizes[:, None].expand(-1, 4), mixed]).to(form.dtype)
    zeros = torch.arange(len(scales), device=device).remainder(17).byte()[:, None].repeat(1, 4)
    parts = all_codes(device, len(scales), 4 * form.detail), scales, zeros if form.weights == "int4-zeros" else None
    assert_stands_for(fastbackend.pack_int4(*parts), int4_matrix(*parts))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_every_mxfp4_exponent(device, dtype):
    """That gives finite values in `dtype`, beside a far smaller one."""
    last, apart = (252, 60) if dtype == torch.bfloat16 else (140, 12)
    exponents = torch.arange(last + 1, device=device)
    parts = all_codes(device, last + 1, 64), torch.stack([exponents, (exponents - apart).clamp(min=0)], 1).byte()
    assert_stands_for(fastbackend.pack_fp4(*parts, dtype=dtype), fp4_matrix(*parts))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("global_scale", [None, 0.37, "one", "rows"])
def test_every_nvfp4_scale(device, dtype, global_scale):
    """Negative, zero and subnormal ones too, each alone in a row and then beside the largest."""
    finite = torch.tensor([byte for byte in range(256) if byte % 128 != 127], dtype=torch.uint8, device=device)
    scales = torch.stack([finite.repeat(2), torch.cat([finite, torch.full_like(finite, 126)])], 1).view(E4M3)
    if isinstance(global_scale, str):
        global_scale = 0.01 + torch.rand(len(scales) if global_scale == "rows" else 1, device=device)
    codes = all_codes(device, len(scales), 32)
    exact = fp4_matrix(codes, scales, 1.0 if global_scale is None else global_scale)
    assert_stands_for(fastbackend.pack_fp4(codes, scales, global_scale, dtype=dtype), exact)


@pytest.mark.parametrize("form", [*FP4, *(form for form in INT4 if form.detail == 32)], ids=str)
def test_a_nan_scale_spoils_its_own_row_alone(device, form):
    codes = all_codes(device, 24, 128)
    if form.weights == "fp4":
        scales = torch.full(
            (24, 128 // form.detail), 127 if form.detail == 32 else 60, dtype=torch.uint8, device=device
        )
        scales[9, 1] = 255
        weight = fastbackend.pack_fp4(codes, scales if form.detail == 32 else scales.view(E4M3), dtype=form.dtype)
    else:
        scales = torch.ones(24, 4, dtype=form.dtype, device=device)
        scales[9, 1] = torch.nan
        weight = fastbackend.pack_int4(codes, scales, codes[:, :4] if form.weights == "int4-zeros" else None)
    out = fastbackend.linear(torch.ones(3, 128, dtype=form.dtype, device=device), weight)
    assert out.isnan().sum(0).tolist() == [0] * 9 + [3] + [0] * 14


@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(("code", "zero", "total"), [(9, None, 128), (9, 7, 256), (9, 0, 1152), (0, 16, -2048)])
def test_zero_points_by_hand(device, m, dtype, code, zero, total):
    codes = torch.full((64, 128), code, dtype=torch.uint8, device=device)
    zeros = None if zero is None else codes.new_full((64, 1), zero)
    weight = fastbackend.pack_int4(codes, codes.new_ones(64, 1, dtype=dtype), zeros)
    assert (fastbackend.linear(codes.new_ones(m, 128, dtype=dtype), weight) == total).all()


@pytest.mark.parametrize("m", [1, 300])
def test_gate_and_up_keep_their_own_global_scales(device, m):
    ones = torch.full((48, 128), 2, dtype=torch.uint8, device=device)
    factors = torch.tensor([2, 0.5], device=device).repeat_interleave(24)
    weight = fastbackend.pack_fp4(ones, torch.ones(48, 8, device=device).to(E4M3), factors, gated=True)
    x = torch.eye(1, 128, dtype=torch.bfloat16, device=device).repeat(m, 1)
    assert_values(fastbackend.gated_linear(x, weight), 0.881)
