"""`linear` and `gated_linear` on packed and 4-bit weights, with the kernels that they choose themselves."""

import pytest
import torch

import fastbackend

from .compare import Failures, assert_same_bits, name_of
from .memory import poison
from .narrow import FORMATS, FP4, INT4, ONE_OF_EACH, NarrowProduct, lossless_matrix, random_weight
from .products import KINDS
from .test_gemm import BATCHED, SMALL, check, run

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("poisoned_outputs")]

LARGE = [(1, 6144, 4096), (7, 4096, 14336), (64, 49153, 576), (513, 6144, 1000), (4099, 4104, 264), (16, 128, 65536)]


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_small_shapes(device, form):
    failures = Failures()
    for index, shape in enumerate(SMALL + BATCHED, FORMATS.index(form)):
        kind = KINDS[index % len(KINDS)]
        failures.run(f"{shape} {kind}", check, NarrowProduct(device, shape, form, kind, gap=8 * (index % 3)))
    failures.assert_none()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ONE_OF_EACH, ids=str)
@pytest.mark.parametrize("shape", LARGE, ids=name_of)
def test_large_shapes(shape, form):
    check(NarrowProduct("cuda", shape, form, KINDS[(LARGE.index(shape) + ONE_OF_EACH.index(form)) % len(KINDS)]))


@pytest.mark.parametrize("form", INT4 + FP4, ids=str)
def test_error_is_that_of_a_weight_rounded_to_16_bits(device, form):
    """Inputs with a mean make a bias in the decoding add up, and a few channels are large, as in a real model."""
    k = 512 if device == "cpu" else 4096
    weight, exact = random_weight(device, 256, k, form)
    x = 1 + torch.randn(300, k, device=device)
    x[:, ::101] *= 30
    for rows in x[:16].to(form.dtype), x.to(form.dtype):
        right = rows.double() @ exact.T
        plain = (rows.float() @ exact.to(form.dtype).float().T).to(form.dtype)
        assert (fastbackend.linear(rows, weight) - right).norm() <= 1.5 * (plain - right).norm()


@pytest.mark.parametrize("form", ONE_OF_EACH, ids=str)
def test_nan_row_stays_in_its_row(device, form):
    product = NarrowProduct(device, (4, 136, 520), form)
    clean = run(product)
    poison(product.x[3])
    assert_same_bits(run(product)[:3], clean[:3])


@pytest.mark.parametrize("op", [fastbackend.linear, fastbackend.gated_linear])
def test_a_weight_that_stayed_plain_runs_as_a_plain_one(device, op):
    weight, x = lossless_matrix(device, 272, 520, "none").relu(), torch.randn(17, 520, device=device).bfloat16()
    packed, expected = fastbackend.pack_weight(weight), op(x, weight)
    assert packed.is_plain
    assert_same_bits(op(x, packed), expected)
    assert_same_bits(op(x, packed, out=poison(expected.clone())), expected)


@pytest.mark.gpu
def test_launches_are_counted_apart():
    product, before = NarrowProduct("cuda", (1, 64, 128), ONE_OF_EACH[0]), fastbackend.launch_counts()
    run(product)
    assert fastbackend.launch_counts() == before | {"packed_gemm": before.get("packed_gemm", 0) + 1}


@pytest.mark.gpu
def test_a_weight_past_32_bits_of_bytes():
    """Its rows repeat a small matrix's, but for the last ones."""
    small = [NarrowProduct("cuda", (3, 1024, 8192), ONE_OF_EACH[1]) for _ in range(2)]
    first, last = (product.weight for product in small)
    repeats = 2**32 // first.data.nbytes + 2
    layout = first.layout._replace(n=1024 * repeats)
    weight = fastbackend.PackedWeight(first.data.repeat(repeats, 1), first.extra.repeat(repeats), layout)
    weight.extra[-len(last.extra) :] = last.extra
    for whole, start, end in zip(*(w.layout.parts(w.data) for w in (weight, first, last)), strict=True):
        whole.unflatten(0, (repeats, -1)).copy_(start)
        whole[-len(end) :] = end
    small[1].expected.check(fastbackend.linear(small[1].x, weight)[:, -1024:])


def test_compiles_once_for_any_token_count_and_any_weights_of_a_layout():
    def mlp(x, gate_up, down):
        return fastbackend.linear(fastbackend.gated_linear(x, gate_up), down, constant_weight=True)

    torch.compiler.reset()
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    for tokens, stance in (5, "default"), (19, "fail_on_recompile"):
        x = torch.randn(tokens, 128).bfloat16()
        weights = random_weight("cpu", 256, 128, ONE_OF_EACH[0])[0], random_weight("cpu", 40, 128, ONE_OF_EACH[3])[0]
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(x, *weights), mlp(x, *weights))
