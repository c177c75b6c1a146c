"""Every compiled GEMM kernel, in every way that it may be launched."""

from functools import partial
from itertools import product as combinations

import pytest
import torch

from fastbackend.ops import gemm_config
from fastbackend.ops.gemm_config import MULTICASTS, NOTHING, WEIGHTS, GemmConfig, Kind, Operands
from fastbackend.ops.linear import run_gemm

from .compare import Failures, name_of
from .products import Product

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

# (M, N, K), and whether the output's rows are 16-byte aligned.
ONE_ELEMENT = (1, 1, 8), False
FEWER_STEPS_THAN_SPLITS = (37, 203, 136), False
FEWER_TOKENS_THAN_SHARERS = (3, 520, 200), True
RING_WRAPS = (300, 523, 4168), True
MORE_TILES_THAN_SMS = (1100, 6920, 200), True

SIXTEEN_BITS = Operands(Kind.SIXTEEN_BITS, 1, 8)


def legal_configs(shallow, operands=SIXTEEN_BITS):
    for (rows, tokens), splits, multicast in combinations(gemm_config.tiles(operands), (*range(1, 9), 16), MULTICASTS):
        stages = 2 if shallow else gemm_config.max_stages(rows, tokens, operands, splits)
        config = GemmConfig(rows, tokens, splits, multicast, stages)
        if gemm_config.problem(config, operands) is None:
            yield config


def tail_configs(operands=SIXTEEN_BITS):
    for (rows, tokens), tail, multicast in combinations(gemm_config.tiles(operands), (64, 104), (NOTHING, WEIGHTS)):
        config = GemmConfig(rows, tokens, 1, multicast, gemm_config.max_stages(rows, tokens, operands, 1), tail)
        if gemm_config.problem(config, operands) is None:
            yield config


def check_all(case, kind, dtype, shallow=False, configs=None):
    __tracebackhide__ = True
    shape, aligned = case
    product = Product("cuda", shape, kind, dtype, gap=8)
    failures = Failures()
    for config in configs or legal_configs(shallow):
        # Alternating covers both sides of the early weight load without doubling the run time.
        constant_weight = (config.splits + shallow + (kind == "gated")) % 2 == 0
        run = partial(
            run_gemm, product.x, product.weight, product.bias, product.gate, constant_weight, True, config=config
        )
        label = f"{config} {constant_weight=}"
        failures.run(label, product.check_into, run, aligned)
    failures.assert_none()


@pytest.mark.parametrize("kind", ["bias", "gated"])
@pytest.mark.parametrize(
    "case",
    [ONE_ELEMENT, FEWER_STEPS_THAN_SPLITS, FEWER_TOKENS_THAN_SHARERS, RING_WRAPS, MORE_TILES_THAN_SMS],
    ids=name_of,
)
def test_deepest_ring(case, kind):
    check_all(case, kind, torch.bfloat16)


@pytest.mark.parametrize("case", [RING_WRAPS, MORE_TILES_THAN_SMS], ids=name_of)
def test_shallowest_ring(case):
    check_all(case, "plain", torch.bfloat16, shallow=True)


@pytest.mark.parametrize("kind", ["bias", "gated"])
def test_fp16(kind):
    check_all(RING_WRAPS, kind, torch.float16)


@pytest.mark.parametrize("kind", ["bias", "gated"])
@pytest.mark.parametrize("case", [FEWER_STEPS_THAN_SPLITS, MORE_TILES_THAN_SMS], ids=name_of)
def test_second_launch_for_the_last_wave(case, kind):
    check_all(case, kind, torch.bfloat16, configs=tail_configs())
