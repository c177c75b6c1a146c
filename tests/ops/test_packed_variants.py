"""Every compiled kernel of the packed and 4-bit formats, in every way that it may be launched."""

from functools import cache, partial

import pytest
import torch

from fastbackend.ops import gemm_config
from fastbackend.ops.gemm_config import NOTHING, Kind, Operands
from fastbackend.ops.linear import run_gemm

from .compare import Failures, assert_same_bits
from .narrow import FP4, LOSSLESS, ONE_OF_EACH, NarrowProduct, in_both_dtypes
from .test_gemm_variants import (
    FEWER_STEPS_THAN_SPLITS,
    FEWER_TOKENS_THAN_SHARERS,
    MORE_TILES_THAN_SMS,
    ONE_ELEMENT,
    RING_WRAPS,
    legal_configs,
    tail_configs,
)

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

# Whole rows run the kernels of 128, and can be ragged. Groups of 64 run those of 32.
KERNEL_FORMATS = [*LOSSLESS[1:], *in_both_dtypes(["int4", "int4-zeros"], [32, 128]), *FP4]
CASES = [
    (ONE_ELEMENT, "plain"),
    (FEWER_STEPS_THAN_SPLITS, "bias"),
    (FEWER_TOKENS_THAN_SHARERS, "gated"),
    (RING_WRAPS, "bias"),
    (MORE_TILES_THAN_SMS, "gated"),
    (RING_WRAPS, "gelu"),
    (MORE_TILES_THAN_SMS, "plain"),
]


@cache
def configs_of(kind, shallow=False):
    return list(legal_configs(shallow, Operands(Kind(kind), 1, 128)))


def check_all(failures, product, aligned, configs):
    for config in configs:
        for constant_weight in [config.splits % 2 == 0, True][: 1 + (config[2:4] == (1, NOTHING))]:
            arguments = product.x, product.weight, product.bias, product.gate, constant_weight, True
            label = f"{list(product.x.shape)} {list(product.weight.shape)} gate={product.gate} {config}"
            run = partial(run_gemm, *arguments, config=config)
            failures.run(f"{label} {constant_weight=}", product.check_into, run, aligned)


@pytest.mark.parametrize("form", KERNEL_FORMATS, ids=str)
def test_every_config(form):
    """Each tile runs every case on its own. Its splits and multicasts are dealt out among the cases."""
    failures = Failures()
    for index, ((shape, aligned), kind) in enumerate(CASES):
        product = NarrowProduct("cuda", shape, form, kind, gap=8)
        configs = configs_of(product.weight.layout.kind, shallow=index >= 5)
        dealt = configs[(index + KERNEL_FORMATS.index(form)) % len(CASES) :: len(CASES)]
        check_all(failures, product, aligned, {*dealt, *(c for c in configs if c[2:4] == (1, NOTHING))})
    failures.assert_none()


@pytest.mark.parametrize("form", ONE_OF_EACH, ids=str)
def test_second_launch_for_the_last_wave(form):
    failures = Failures()
    for (shape, aligned), kind in (MORE_TILES_THAN_SMS, "bias"), (MORE_TILES_THAN_SMS, "gated"), CASES[1]:
        product = NarrowProduct("cuda", shape, form, kind, gap=8)
        check_all(failures, product, aligned, tail_configs(product.weight.layout.operands()))
    failures.assert_none()


@pytest.mark.parametrize(("form", "kind"), list(zip(LOSSLESS, ["plain", "bias", "gated"], strict=True)), ids=str)
@pytest.mark.parametrize("k", [4168, 6144])
def test_lossless_has_the_bits_of_the_plain_gemm(form, kind, k):
    """Wherever the splits cut K alike. If K is not split, any plain tile stands in for one that it lacks."""
    product, failures = NarrowProduct("cuda", (300, 523, k), form, kind), Failures()
    plain_weight, operands = product.matrix.to(torch.bfloat16), product.weight.layout.operands()
    plain_configs = {config[:4]: config for config in configs_of(Kind.SIXTEEN_BITS)}

    def compare(config, plain_config):
        results = [
            run_gemm(product.x, weight, product.bias, product.gate, False, config=its_config)
            for weight, its_config in ((product.weight, config), (plain_weight, plain_config))
        ]
        assert_same_bits(*results)

    for config in configs_of(operands.kind):
        unsplit = next(iter(plain_configs.values())) if config.splits == 1 else None
        cuts_alike = config.splits == 1 or k % (128 * config.splits) == 0
        if cuts_alike and config.multicast == NOTHING and (plain_config := plain_configs.get(config[:4], unsplit)):
            failures.run(str(config), compare, config, plain_config)
    assert failures.cases >= len(gemm_config.tiles(operands))
    failures.assert_none()
