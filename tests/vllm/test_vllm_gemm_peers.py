"""The benchmarks' Marlin, through vLLM's own code up to the two kernels, which stand-ins replace."""

import inspect

import pytest
import torch
from test_bench import cpu_pool
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.utils import marlin_utils

from fastbackend.bench.gemm_case import GemmCase, Variant
from fastbackend.bench.gemm_inputs import GemmInputs
from fastbackend.bench.marlin import marlin
from fastbackend.bench.measure import mismatch
from fastbackend.bench.pool import Pool
from fastbackend.bench.shapes import Shape

pytestmark = pytest.mark.skipif(
    "g_idx" in inspect.signature(marlin_utils.apply_gptq_marlin_linear).parameters,
    reason="the peer is for releases whose Marlin has no activation order",
)
CASES = [("int4", 32), ("int4", -1), ("int4-zeros", 32), ("fp4", 16), ("fp4", 32)]


@pytest.mark.parametrize("weights, group_size", CASES)
@pytest.mark.parametrize("n", [128, 96])
def test_marlin_gets_its_operands(weights, group_size, n, monkeypatch):
    inputs = GemmInputs(GemmCase(3, Shape(n, 256, weights=weights), Variant(group_size, bias=True)), cpu_pool(0.02))
    seen = []

    def repack(b_q_weight, size_k, size_n, num_bits):
        codes = (b_q_weight[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
        assert codes.shape == (size_k, size_n) and torch.equal(codes.T[:n].byte(), inputs.narrow.quantized.codes)
        return b_q_weight.reshape(size_k // 16, -1)

    def multiply(a, b_q_weight, b_bias, b_scales, global_scale, b_zeros, workspace, b_q_type_id, **sizes):
        groups, padded = inputs.narrow.quantized.scales.shape[1], sizes["size_n"]
        assert b_scales.shape == (groups, padded) and b_bias.shape == (padded,)
        assert (global_scale is not None) == (group_size == 16)
        assert (0 if b_zeros is None else b_zeros.numel()) == groups * padded // 8 * (weights == "int4-zeros")
        seen.append(padded)
        return a.new_zeros(len(a), padded)

    monkeypatch.setattr(_custom_ops, "gptq_marlin_repack", repack)
    monkeypatch.setattr(marlin_utils, "num_compute_units", lambda index: 132)
    monkeypatch.setattr(torch.ops.vllm, "marlin_gemm", multiply)
    assert marlin(inputs).call(0).shape == (3, n) and seen == [128]


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("weights, group_size", CASES)
def test_marlin_gives_the_right_output(weights, group_size):
    case = GemmCase(3, Shape(96, 256, weights=weights), Variant(group_size, bias=True))
    inputs = GemmInputs(case, Pool(0.02, elements=1 << 20))
    assert mismatch(marlin(inputs).call(0), inputs.expected()) is None
