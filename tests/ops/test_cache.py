"""`write_kv` and `rope_write_kv`."""

import pytest
import torch

import fastbackend

from .batches import LAYOUTS, poisoned_caches
from .compare import DTYPES, Expected, assert_same_bits, name_of
from .memory import assert_padding_untouched, padded_copy, poison
from .test_norm import normalize

POSITIONS = 512
EPS = 0.25
# Tokens, heads, KV heads, head size.
SHAPES = [(0, 4, 2, 64), (1, 32, 8, 128), (37, 9, 3, 64), (5, 7, 1, 16), (19, 4, 4, 80), (3, 160, 40, 256)]


class Step:
    """q, k and v as views of one projection's output, and shuffled slots in a poisoned cache."""

    def __init__(self, device, shape, dtype=torch.bfloat16, layout="halves", page=16, cache_dtype=None):
        tokens, heads, kv_heads, size = shape
        self.qkv = padded_copy(torch.randn(tokens, (heads + 2 * kv_heads) * size, dtype=dtype, device=device))
        self.q, self.k, self.v = self.qkv.unflatten(1, (-1, size)).split([heads, kv_heads, kv_heads], 1)
        pages = tokens // page + 3
        self.caches = poisoned_caches(layout, pages, page, kv_heads, size, cache_dtype or dtype, device)
        self.slots = torch.randperm(pages * page, device=device)[:tokens]
        self.positions = torch.randint(POSITIONS, (tokens,), device=device)
        self.stored = torch.arange(tokens, device=device)

    def skip_some(self):
        """Give three rows slots outside the cache, and the last four no slot at all."""
        capacity = self.caches[0].shape[0] * self.caches[0].shape[1]
        self.slots = self.slots[:-4]
        self.slots[:3] = torch.tensor([-1, capacity, 2**32 + 1])
        self.stored = self.stored[3:-4]

    def take_stored(self):
        """The keys and values at the slots. Nothing else in the caches' memory may have changed."""
        page = self.caches[0].shape[1]
        places = self.slots[self.stored] // page, self.slots[self.stored] % page
        stored = [cache[places] for cache in self.caches]
        for cache, rows in zip(self.caches, stored, strict=True):
            cache[places] = poison(rows.clone())
        for name, cache in zip("kv", self.caches, strict=True):
            assert_same_bits(cache._base, poison(cache._base.clone()), f"{name}_cache memory outside the slots")
        return stored

    def check_write(self):
        fastbackend.write_kv(self.k, self.v, *self.caches, self.slots)
        k, v = self.take_stored()
        assert_same_bits(k, self.k[self.stored], "k")
        assert_same_bits(v, self.v[self.stored], "v")

    def check_rope(self, table_dtype=None, rotated=None, normalized="", offset=0.0, sections=0):
        """`normalized` names some of q, k and v. With `sections`, the frequencies take turns at that many positions."""
        size, device = self.q.shape[-1], self.q.device
        half = (rotated or size) // 2
        angles = torch.rand(POSITIONS, half, device=device) * 2 * torch.pi
        cos_sin = padded_copy(torch.cat([angles.cos(), angles.sin()], 1).to(table_dtype or self.q.dtype), gap=0)
        rows, positions = cos_sin[self.positions.clamp(0, POSITIONS - 1), None], self.positions
        options = {f"{name}_weight": self.q.new_empty(size).normal_() for name in "qk" if name in normalized}
        if sections:
            positions = torch.randint(POSITIONS, (sections, len(self.q)), device=device)
            turns = options["position_rows"] = torch.arange(half, dtype=torch.int32, device=device) % sections
            for column in range(2 * half):
                rows[:, 0, column] = cos_sin[positions[turns[column % half]], column]

        def transform(x, rows, weight):
            return rotate(x if weight is None else normalize(x, weight + offset, EPS), rows)

        expected_q = Expected.of(transform, self.q, rows, options.get("q_weight"))
        expected_k = Expected.of(transform, self.k[self.stored], rows[self.stored], options.get("k_weight"))
        k_before, v_before = self.k.clone(), self.v.clone()

        options |= dict(normalize_v="v" in normalized, eps=EPS, weight_offset=offset)
        fastbackend.rope_write_kv(self.q, self.k, self.v, positions, cos_sin, *self.caches, self.slots, **options)
        k, v = self.take_stored()
        expected_q.check(self.q, "q")
        expected_k.check(k, "stored k")
        if "v" in normalized:
            Expected.of(lambda v: normalize(v, 1, EPS), v_before[self.stored]).check(v, "stored v")
        else:
            assert_same_bits(v, v_before[self.stored], "stored v")
        assert_same_bits(self.k, k_before, "k")
        assert_same_bits(self.v, v_before, "v")
        assert_padding_untouched(self.qkv, "qkv")


def rotate(x, cos_sin):
    half = cos_sin.shape[-1] // 2
    cos, sin = cos_sin[..., :half].to(x.dtype), cos_sin[..., half:].to(x.dtype)
    x, rest = x.tensor_split([2 * half], -1)
    return torch.cat([x * torch.cat([cos, cos], -1) + x.roll(half, -1) * torch.cat([-sin, sin], -1), rest], -1)


both_ops = pytest.mark.parametrize("check", [Step.check_write, Step.check_rope], ids=["write_kv", "rope_write_kv"])


@both_ops
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_shapes(device, shape, dtype, check):
    check(Step(device, shape, dtype))


@both_ops
@pytest.mark.parametrize("page", [16, 256])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_skipped_rows(device, layout, page, check):
    step = Step(device, (40, 4, 2, 96), layout=layout, page=page)
    step.skip_some()
    check(step)


@pytest.mark.gpu
@both_ops
@pytest.mark.parametrize("shape", [(4099, 32, 8, 128), (70001, 2, 1, 16)], ids=name_of)
def test_many_tokens(shape, check):
    check(Step("cuda", shape))


@pytest.mark.parametrize("size", [8, 72])
def test_write_takes_any_multiple_of_8(device, size):
    Step(device, (9, 3, 3, size)).check_write()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_fp32_table(device, dtype):
    Step(device, (21, 4, 2, 128), dtype).check_rope(torch.float32)


@pytest.mark.parametrize(("normalized", "offset"), [("", 0.0), ("qk", 0.0), ("qkv", 1.0), ("k", 1.0), ("v", 0.0)])
@pytest.mark.parametrize(
    ("size", "rotated"), [(16, 16), (80, 32), (96, 96), (128, 96), (128, 128), (256, 64), (512, 128)]
)
def test_normalized_and_partly_rotated_heads(device, size, rotated, normalized, offset):
    step = Step(device, (21, 7, 3, size))
    step.skip_some()
    step.check_rope(rotated=rotated, normalized=normalized, offset=offset)


@pytest.mark.parametrize("table_dtype", [None, torch.float32], ids=name_of)
def test_each_frequency_reads_its_own_row_of_positions(device, table_dtype):
    Step(device, (21, 4, 2, 256)).check_rope(table_dtype, rotated=64, normalized="qk", sections=3)


def test_positions_are_clamped_to_the_table(device):
    step = Step(device, (5, 4, 2, 64))
    step.positions = torch.tensor([-1, 0, POSITIONS - 1, POSITIONS, 2**32 + 1], device=device)
    step.check_rope()
