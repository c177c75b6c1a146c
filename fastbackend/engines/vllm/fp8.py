"""Runs the linear layers of FP8 models on `scaled_linear`, as a kernel that vLLM's FP8 methods choose."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.kernels import linear as kernels

from fastbackend import Quantized
from fastbackend.engines.e4m3 import E4m3Linear
from fastbackend.engines.support import e4m3_linear_objection

_Base = getattr(kernels, "Fp8LinearKernel", None) or kernels.FP8ScaledMMLinearKernel  # renamed in 0.36
# Other methods add to what their kernel's config says, such as a bound on the activations' scale.
_METHODS = ("fp8", "compressed-tensors")
# The extent of one scale in the activations, and those in the weights that go with it. -1 is the whole dimension.
_TENSOR, _TOKEN, _CHANNEL = (-1, -1), (1, -1), (-1, 1)
_WEIGHT_GROUPS = {_TENSOR: (_TENSOR, _TOKEN, _CHANNEL), _TOKEN: (_TENSOR, _TOKEN, _CHANNEL), (1, 128): ((128, 128),)}


def method_objection(config: VllmConfig) -> str | None:
    method = config.model_config.quantization
    if method is not None and envs.VLLM_BATCH_INVARIANT:  # vLLM's FP8 methods then go round their kernel
        return "the model is quantized, and VLLM_BATCH_INVARIANT is set"
    return None if method is None or method in _METHODS else f"the model is quantized with {method}"


class Kernel(_Base):  # type: ignore[misc, valid-type]
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        objection = _scheme_objection(config) or e4m3_linear_objection(config.weight_shape[1])
        return objection is None, objection

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.fastbackend_kernel = self

    def operands(self, layer: Any) -> E4m3Linear:
        """Read from the layer at each call, since reloading replaces its tensors."""
        scaling = self.config.activation_quant_key.scale
        block = tuple(scaling.group_shape) not in (_TENSOR, _TOKEN)
        weight_scale = getattr(layer, "weight_scale_inv", None)
        if weight_scale is None:
            weight_scale = layer.weight_scale
        weight = layer.weight.data if block else layer.weight.data.t()
        input_scale = layer.input_scale.data if scaling.static else None
        return E4m3Linear(weight, weight_scale.data.float(), input_scale, block, self.config.input_dtype)

    def apply_weights(self, layer: Any, x: Tensor | Quantized, bias: Tensor | None = None) -> Tensor:
        return self.operands(layer).linear(x, bias)

    def apply_scaled_mm(self, **arguments: Any) -> Tensor:
        raise NotImplementedError("only the base class's apply_weights calls this")


def kernel_of(layer: object) -> Kernel | None:
    return getattr(layer, "fastbackend_kernel", None)


def operands_of(layer: object) -> E4m3Linear | None:
    kernel = kernel_of(layer)
    return kernel.operands(layer) if kernel else None


def _scheme_objection(config: Any) -> str | None:
    x, weight = config.activation_quant_key, config.weight_quant_key
    plain = all(key.dtype == torch.float8_e4m3fn and key.scale.dtype == torch.float32 for key in (x, weight))
    group = tuple(x.scale.group_shape)
    known = tuple(weight.scale.group_shape) in _WEIGHT_GROUPS.get(group, ()) and x.scale.static == (group == _TENSOR)
    return None if plain and known else "another scheme"


@contextmanager
def selecting_fp8_kernel(objection: str | None) -> Iterator[None]:
    """Give `Kernel` to each FP8 layer built inside this context that it can serve."""
    stock_choose = kernels.choose_scaled_mm_linear_kernel

    # vLLM asks the same question for int8, and for FP8 weights with 16-bit activations.
    fp8_lists = kernels._POSSIBLE_FP8_KERNELS, kernels._POSSIBLE_FP8_BLOCK_KERNELS

    def choose(config: Any, possible_kernels: Any, *args: Any, **kwargs: Any) -> type:
        ours = objection is None and possible_kernels in fp8_lists and Kernel.can_implement(config)[0]
        return Kernel if ours else stock_choose(config, possible_kernels, *args, **kwargs)

    with patch.object(kernels, "choose_scaled_mm_linear_kernel", choose):
        yield
