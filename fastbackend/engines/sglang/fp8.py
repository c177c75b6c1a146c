"""Runs the linear layers of FP8 models on `scaled_linear`, with the weights as SGLang laid them out."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from fastbackend import Quantized
from fastbackend.engines.e4m3 import E4m3Linear
from fastbackend.engines.sglang.methods import is_stock, stock_class
from fastbackend.engines.support import e4m3_linear_objection, e4m3_objection

# Each is None in a release that lacks it, whose layers of that format then stay stock.
_METHODS = (
    stock_class("sglang.srt.layers.quantization.fp8:Fp8LinearMethod"),
    stock_class("sglang.srt.layers.quantization.modelopt_quant:ModelOptFp8LinearMethod"),
)
_COMPRESSED = (
    stock_class("sglang.srt.layers.quantization.compressed_tensors.compressed_tensors:CompressedTensorsLinearMethod"),
    stock_class("sglang.srt.layers.quantization.compressed_tensors.schemes:CompressedTensorsW8A8Fp8"),
)


def scheme_of(layer: Any) -> Any:
    """What holds the layer's FP8 settings, or None. A subclass could rotate the input, or move the weights."""
    method, scheme = layer.quant_method, getattr(layer, "scheme", None)
    if type(method) in _METHODS:
        return method
    return scheme if (type(method), type(scheme)) == _COMPRESSED else None


def fp8_objection(layer: Any, capability: tuple[int, int]) -> str | None:
    scheme = scheme_of(layer)
    if objection := e4m3_objection(capability):
        return objection
    if not is_stock(layer.quant_method, "apply") or not is_stock(scheme, "apply_weights"):
        return "another plugin has changed its method"
    other_kernel = getattr(scheme, "use_marlin", False) or getattr(scheme, "use_mxfp8", False)
    if other_kernel or list(_block_size(layer) or (128, 128)) != [128, 128]:
        return "another FP8 scheme"
    found = operands(layer)
    weight, scale, block = found.weight, found.weight_scale, found.block
    if weight.dtype != torch.float8_e4m3fn or not weight.is_contiguous():
        return "the weight is not a dense matrix"
    shapes = [tuple(-(-size // 128) for size in weight.shape)] if block else [(1,), weight.shape[:1]]
    if scale.dtype != torch.float32 or scale.shape not in shapes:
        return "the scales are laid out for another kernel"
    return e4m3_linear_objection(weight.shape[1])


def take_fp8(layer: Any) -> None:
    """The method keeps its class, since reloading weights calls on the rest of it."""
    layer.quant_method = copy(layer.quant_method)
    layer.quant_method.apply = _apply
    if hasattr(layer.quant_method, "apply_into"):
        layer.quant_method.apply_into = _apply_into


def is_fp8(layer: Any) -> bool:
    return getattr(layer.quant_method, "apply", None) is _apply


def operands(layer: Any) -> E4m3Linear:
    """Read from the layer at each call, since reloading replaces its tensors."""
    if _block_size(layer):
        scale = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
        return E4m3Linear(layer.weight.data, scale.data, None, True, layer.orig_dtype)
    # A channel's scales are a column if they were loaded, and a row if SGLang quantized the weight itself.
    scale, input_scale = layer.weight_scale.data.view(-1), getattr(layer.input_scale, "data", None)
    return E4m3Linear(layer.weight.data.t(), scale, input_scale, False, layer.orig_dtype)


def activations(x: Tensor | tuple[Any, ...]) -> Tensor | Quantized:
    """SGLang's own fused kernels hand on a tuple that begins with the values and their scale."""
    return x if isinstance(x, Tensor) else Quantized(*x[:2])


def _block_size(layer: Any) -> Any:
    return getattr(scheme_of(layer), "weight_block_size", None)


def _apply_into(layer: Any, x: Tensor | tuple[Any, ...], output: Tensor, bias: Tensor | None = None) -> Tensor:
    return output.copy_(_apply(layer, x, bias))


def _apply(layer: Any, x: Tensor | tuple[Any, ...], bias: Tensor | None = None) -> Tensor:
    return operands(layer).linear(activations(x), bias)
