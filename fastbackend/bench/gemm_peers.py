"""Other libraries' GEMMs, each called as vLLM calls it."""

import runpy
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbackend.bench import timing
from fastbackend.bench.gemm_inputs import GemmInputs, NarrowWeight
from fastbackend.bench.measure import Contender
from fastbackend.bench.pool import clones
from fastbackend.bench.quantized import MXFP4_GROUP, Int4
from fastbackend.bench.vllm_library import vllm_file, vllm_kernels


@cache
def _silu_and_mul() -> Callable[[Tensor], Tensor]:
    """SiLU-mul as a single kernel: vLLM's if it is installed, and otherwise one that torch compiles."""

    def plain(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return F.silu(gate) * up

    def with_vllm(both: Tensor) -> Tensor:
        out = both.new_empty(len(both), both.shape[1] // 2)
        torch.ops._C.silu_and_mul(out, both)
        return out

    return with_vllm if hasattr(vllm_kernels(), "silu_and_mul") else torch.compile(plain)


def activated(inputs: GemmInputs, multiply: timing.Call) -> Contender:
    if not inputs.gated:
        return Contender(multiply, tolerance=inputs.tolerance)
    activate = _silu_and_mul()
    return Contender(lambda index: activate(multiply(index)), tolerance=inputs.tolerance)


def cublas(inputs: GemmInputs) -> Contender:
    x, weights, bias = inputs.x, inputs.plain_weights, inputs.bias
    return activated(inputs, lambda index: F.linear(x, weights[index], bias))


def cutlass(inputs: GemmInputs) -> Contender:
    assert inputs.scales
    x, weights, (x_scale, weight_scale) = inputs.x, inputs.plain_weights, inputs.scales
    weight_scale = weight_scale.T if inputs.in_blocks else weight_scale
    # The kernel for blocks takes no bias.
    own_bias, later_bias = (None, inputs.bias) if inputs.in_blocks else (inputs.bias, None)

    def multiply(index: int) -> Tensor:
        out = x.new_empty(len(x), len(weights[index]), dtype=torch.bfloat16)
        vllm_kernels().cutlass_scaled_mm(out, x, weights[index].T, x_scale, weight_scale, own_bias)
        return out if later_bias is None else out.add_(later_bias)

    return activated(inputs, multiply)


def deepgemm(inputs: GemmInputs) -> Contender:
    """It compiles a kernel for each weight's shape and each tile, which takes seconds."""
    from vllm.utils.deep_gemm import fp8_gemm_nt

    assert inputs.scales
    x, weights, bias, (x_scale, weight_scale) = inputs.x, inputs.plain_weights, inputs.bias, inputs.scales
    # TMA reads the scales, in columns that start on 16 bytes.
    x_scale = x_scale.new_empty(x_scale.shape[1], -(-len(x) // 4) * 4).T[: len(x)].copy_(x_scale)

    def multiply(index: int) -> Tensor:
        out = x.new_empty(len(x), len(weights[index]), dtype=torch.bfloat16)
        fp8_gemm_nt((x, x_scale), (weights[index], weight_scale), out, is_deep_gemm_e8m0_used=False)
        return out if bias is None else out.add_(bias)

    return activated(inputs, multiply)


def words(codes: Tensor) -> Tensor:
    """Each eight codes of a row as an int32, with the first in the lowest bits."""
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)


def _for_machete(narrow: NarrowWeight) -> Int4:
    own = narrow.quantized
    if isinstance(own, Int4) and own.codes.shape[1] // own.scales.shape[1] in (64, 128, own.codes.shape[1]):
        return own
    return narrow.usual_int4


@cache
def _machete_type(with_zeros: bool) -> int:
    types = runpy.run_path(vllm_file("scalar_type.py"))["scalar_types"]
    return int((types.uint4 if with_zeros else types.uint4b8).id)


@lru_cache(maxsize=1)
def _machete_tensors(narrow: NarrowWeight) -> list[Tensor]:
    """The codes, the scales [groups, N], and the scaled zero points if there are any."""
    codes, scales, zeros = _for_machete(narrow)
    if len(codes) % 128 or codes.shape[1] % 64:
        raise ValueError("needs N to be a multiple of 128, and K of 64")
    kind = _machete_type(zeros is not None)
    tensors = [vllm_kernels().machete_prepack_B(words(codes).T, scales.dtype, kind, scales.dtype), scales.T]
    return tensors if zeros is None else [*tensors, -(scales * zeros).T]


def machete(inputs: GemmInputs) -> Contender:
    """For FP4 and for groups that it lacks, it multiplies by the same matrix rounded to symmetric INT4."""
    assert inputs.narrow
    x, bias, weight = inputs.x, inputs.bias, _for_machete(inputs.narrow)
    copies = clones(inputs.count, *_machete_tensors(inputs.narrow))
    groups, kind = weight.scales.shape[1], _machete_type(weight.zeros is not None)
    group_size = -1 if groups == 1 else x.shape[1] // groups

    def multiply(index: int) -> Tensor:
        codes, scales, *zeros = copies[index]
        out: Tensor = vllm_kernels().machete_mm(
            x, codes, kind, None, scales, zeros[0] if zeros else None, group_size, None, None, None
        )
        return out if bias is None else out.add_(bias)

    contender = activated(inputs, multiply)
    if weight is not inputs.narrow.quantized:
        return contender._replace(expected=lambda: inputs.product(weight.values()))
    # It rounds each scaled zero point to 16 bits, which shifts a whole group.
    return contender if weight.zeros is None else contender._replace(tolerance=4 * inputs.tolerance)


@lru_cache(maxsize=1)
def _humming_layer(narrow: NarrowWeight, bias: Tensor | None) -> Any:
    from humming.layer import HummingLayer

    assert narrow.quantized
    weight = narrow.quantized
    (n, k), groups = weight.codes.shape, weight.scales.shape[1]
    tensors = {"weight": words(weight.codes), "weight_scale": weight.scales}
    config: dict[str, Any] = {"dtype": "float4e2m1", "group_size": k // groups}
    if isinstance(weight, Int4):
        config = {"dtype": "int4", "group_size": k // groups * (groups > 1), "has_zero_point": weight.zeros is not None}
        if weight.zeros is not None:
            tensors["zero_point"] = words(weight.zeros.T).T
    elif k // groups == MXFP4_GROUP:
        config["scale_dtype"] = "float8e8m0"
        tensors["weight_scale"] = weight.scales.view(torch.float8_e8m0fnu)
    elif weight.global_scale is not None:
        config |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
        tensors["weight_scale_2"] = weight.global_scale
    if bias is not None:
        tensors["bias"] = bias
    with weight.codes.device:
        layer = HummingLayer(n, k, config, None, 256, 128, has_bias=bias is not None, torch_dtype=narrow.dtype)
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def humming(inputs: GemmInputs) -> Contender:
    from humming.forward import humming_forward

    layer = _humming_layer(inputs.narrow, inputs.bias)
    tensors = {name: tensor.data for name, tensor in layer.named_parameters()}
    copies = [dict(zip(tensors, copy, strict=True)) for copy in clones(inputs.count, *tensors.values())]
    x, config, locks = inputs.x, layer.humming_config, layer.locks
    return activated(inputs, lambda index: humming_forward(config, x, **copies[index], locks=locks))
