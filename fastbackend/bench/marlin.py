"""vLLM's Marlin as a peer. On Hopper, stock runs it for FP4 and for the INT4 layers that Machete refuses."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fastbackend.bench.gemm_inputs import GemmInputs, NarrowWeight
from fastbackend.bench.gemm_peers import activated, words
from fastbackend.bench.measure import Contender
from fastbackend.bench.pool import clones
from fastbackend.bench.quantized import Fp4, Int4

# A function of vLLM's, and by the names of its arguments, the tensors that each call has a copy of.
Prepared = tuple[Callable[..., Tensor], dict[str, Tensor]]


def _int4(weight: Int4, utils: Any) -> Prepared:
    from vllm._custom_ops import gptq_marlin_repack
    from vllm.scalar_type import scalar_types

    (n, k), groups = weight.codes.shape, weight.scales.shape[1]
    group_size = -1 if groups == 1 else k // groups
    padded_n, padded_k = utils.marlin_padded_nk(n, k, group_size)
    sizes = n, k, padded_n, padded_k
    codes = utils.marlin_pad_qweight(words(weight.codes).T.contiguous(), *sizes)
    scales = utils.marlin_pad_scales(weight.scales.T.contiguous(), *sizes, group_size)
    zeros = codes.new_empty(0)
    if weight.zeros is not None:
        zeros = utils.marlin_pad_scales(weight.zeros.T.contiguous().int(), *sizes, group_size)
        zeros = utils.marlin_zero_points(zeros, len(zeros), padded_n, 4)
    kind = scalar_types.uint4b8 if weight.zeros is None else scalar_types.uint4
    return partial(
        utils.apply_gptq_marlin_linear, wtype=kind, output_size_per_partition=n, input_size_per_partition=k
    ), {
        "weight": gptq_marlin_repack(codes, size_k=padded_k, size_n=padded_n, num_bits=4),
        "weight_scale": utils.marlin_permute_scales(scales, padded_k, padded_n, group_size),
        "weight_zp": zeros,
    }


def _fp4(weight: Fp4) -> Prepared:
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as utils

    n, k = weight.codes.shape
    layer: Any = nn.Module()
    layer.output_size_per_partition, layer.input_size_per_partition, layer.params_dtype = n, k, weight.dtype
    stored = {"weight": words(weight.codes).view(torch.uint8), "weight_scale": weight.scales}
    for name, tensor in (stored | {"weight_global_scale": weight.global_scale}).items():
        if tensor is not None:
            setattr(layer, name, nn.Parameter(tensor.clone(), requires_grad=False))
    utils.prepare_fp4_layer_for_marlin(layer)
    global_scale = getattr(layer, "weight_global_scale", None)
    multiply = partial(utils.apply_fp4_marlin_linear, weight_global_scale=global_scale, size_n=n, size_k=k)
    return multiply, {name: getattr(layer, name).data for name in stored}


@lru_cache(maxsize=1)
def _prepared(narrow: NarrowWeight, utils: Any) -> Prepared:
    assert narrow.quantized
    return _int4(narrow.quantized, utils) if isinstance(narrow.quantized, Int4) else _fp4(narrow.quantized)


def marlin(inputs: GemmInputs) -> Contender:
    from vllm.model_executor.layers.quantization.utils import marlin_utils as utils

    assert inputs.narrow
    multiply, tensors = _prepared(inputs.narrow, utils)
    copies = [dict(zip(tensors, copy, strict=True)) for copy in clones(inputs.count, *tensors.values())]
    x, bias, locks = inputs.x, inputs.bias, utils.marlin_make_workspace_new(inputs.x.device, 4)
    if bias is not None:
        padded_n, _ = utils.marlin_repacked_nk(tensors["weight"], 4)
        bias = utils.marlin_permute_bias(utils.marlin_pad_dim(bias, len(bias), padded_n))
    return activated(inputs, lambda index: multiply(x, **copies[index], workspace=locks, bias=bias))
