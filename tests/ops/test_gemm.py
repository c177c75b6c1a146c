"""`linear` and `gated_linear`, with the kernels that they choose themselves."""

import pytest
import torch

import fastbackend

from .compare import DTYPES, assert_same_bits, assert_values, name_of
from .graphs import assert_every_run_gives
from .memory import assert_padding_untouched, padded, padded_copy, poison
from .products import KINDS, Product

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

SMALL = [(0, 16, 8), (1, 1, 8), (1, 64, 64), (3, 7, 24), (8, 129, 72), (17, 100, 520), (65, 264, 136), (129, 1, 200)]
BATCHED = [(40, 64), (2, 3, 40, 64), (2, 1, 5, 33, 64), (2, 0, 16, 8)]
LARGE = [
    (1, 6144, 4096),
    (7, 4096, 14336),
    (32, 14336, 4096),
    (64, 49153, 576),
    (100, 960, 576),
    (255, 4100, 1000),
    (513, 6144, 4096),
    (4099, 4104, 264),
    (70001, 24, 8),
    (16, 128, 65536),
]


def run(product, **options):
    if product.gated:
        return fastbackend.gated_linear(product.x, product.weight, activation=product.activation, **options)
    return fastbackend.linear(product.x, product.weight, product.bias, **options)


def check(product):
    product.expected.check(run(product))
    product.check_into(lambda out: run(product, out=out, constant_weight=True), aligned=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SMALL + BATCHED, ids=name_of)
def test_small_shapes(device, shape, kind, dtype):
    check(Product(device, shape, kind, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype"), [("bias", torch.float16), *((k, torch.bfloat16) for k in KINDS)], ids=name_of
)
@pytest.mark.parametrize("shape", LARGE, ids=name_of)
def test_large_shapes(shape, kind, dtype):
    check(Product("cuda", shape, kind, dtype))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 72, 40), (5, 203, 136), (130, 136, 72), (2, 3, 16, 64)], ids=name_of)
def test_strided_rows(device, shape, kind):
    product = Product(device, shape, kind, gap=24)
    product.check_into(lambda out: run(product, out=out), aligned=True)


def test_out_is_returned(device):
    for kind in KINDS:
        product = Product(device, (2, 8, 8), kind)
        out = product.x.new_empty(2, 8)
        assert run(product, out=out) is out


def test_single_row_may_have_any_stride(device):
    product = Product(device, (1, 1, 64))
    product.x, product.weight = (tensor.as_strided((1, 64), (3, 1)) for tensor in (product.x, product.weight))
    check(product)


def test_gate_saturates_without_nan(device):
    gates = torch.tensor([-30000.0, -200, -100, 0, 50, 100, 200, 30000], device=device)
    x = torch.ones(1, 8, dtype=torch.bfloat16, device=device)
    weight = torch.cat([gates, torch.ones_like(gates)])[:, None].expand(-1, 8).div(8).to(x.dtype).contiguous()
    assert_values(fastbackend.gated_linear(x, weight), gates.clamp(min=0), slack=1e-30)


@pytest.mark.parametrize("n", [16, 576, 2112])
@pytest.mark.parametrize("m", [1, 3, 4, 129])
def test_partial_tiles_of_ones(device, m, n):
    x, weight = (padded((rows, 256), torch.bfloat16, device, gap=128).fill_(1) for rows in (m, n))
    out = fastbackend.linear(x, weight, out=padded((m, n), torch.bfloat16, device, gap=128))
    assert_same_bits(out, torch.full_like(out, 256))
    assert_padding_untouched(out)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_row_stays_in_its_row(device, kind):
    product = Product(device, (4, 136, 520), kind)
    clean = run(product)
    poison(product.x[3])
    assert_same_bits(run(product)[:3], clean[:3])


@pytest.mark.gpu
def test_long_sum_does_not_stall():
    x, weight = (torch.ones(rows, 65536, dtype=torch.bfloat16, device="cuda") for rows in (16, 128))
    out = fastbackend.linear(x, weight)
    assert_same_bits(out, torch.full_like(out, 65536))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    product = Product("cuda", (3, 3, 64))
    far = torch.empty(3, 2**30 + 64, dtype=torch.bfloat16, device="cuda")
    x, weight = far[:, :64].copy_(product.x), far[:, 64:128].copy_(product.weight)
    product.expected.check(fastbackend.linear(x, weight, out=poison(far[:, 128:131])))


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "runs"), [(128, 256, 2000), (8, 4096, 300), (2048, 4096, 100)])
def test_integers_are_exact_on_every_run_beside_memory_traffic(m, n, runs):
    x, weight = (padded_copy(torch.randint(-1, 2, (rows, 4096), device="cuda").bfloat16()) for rows in (m, n))
    exact = (x.double() @ weight.double().T).bfloat16()
    traffic, stream = torch.zeros(2**24, device="cuda"), torch.cuda.Stream()

    def load_memory():
        with torch.cuda.stream(stream):
            traffic.neg_()

    assert_every_run_gives([exact], lambda: [fastbackend.linear(x, weight)], runs, between=load_memory)


def test_unknown_activation():
    with pytest.raises(ValueError, match="activation must be 'silu' or 'gelu_tanh', got 'gelu'"):
        fastbackend.gated_linear(torch.ones(1, 8), torch.ones(16, 8), activation="gelu")


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("gate", [2.0**100, torch.inf])
def test_a_huge_gate_passes_through(device, activation, gate):
    x = torch.eye(1, 8, dtype=torch.bfloat16, device=device)
    weight = x.new_zeros(16, 8)
    weight[:8, 0], weight[8:, 0] = gate, 1
    assert (fastbackend.gated_linear(x, weight, activation=activation) == gate).all()
