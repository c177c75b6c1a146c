"""Runs the linear layers of FP8 models on `scaled_linear`, as a kernel that vLLM's FP8 methods choose."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.platforms import current_platform

from fastbackend import Quantized, scaled_linear
from fastbackend.engines.e4m3 import E4m3Linear
from fastbackend.engines.hooks import replaced
from fastbackend.engines.support import e4m3_linear_objection, e4m3_objection
from fastbackend.engines.vllm.versions import maps_weights

# Renamed in 0.36.
_Base: Any = kernels.Fp8LinearKernel if hasattr(kernels, "Fp8LinearKernel") else kernels.FP8ScaledMMLinearKernel
# The extent of one scale in the activations, and those in the weights that go with it. -1 is the whole dimension.
_TENSOR, _TOKEN, _CHANNEL, _BLOCK = (-1, -1), (1, -1), (-1, 1), (1, 128)
_WEIGHT_GROUPS = {_TENSOR: (_TENSOR, _TOKEN, _CHANNEL), _TOKEN: (_TENSOR, _TOKEN, _CHANNEL), _BLOCK: ((128, 128),)}


class Kernel(_Base):
    """It keeps the whole contract of vLLM's FP8 kernels, so any method may choose it, for a drafter too."""

    after_gemm = False

    def __init__(self, config: Any, layer_param_names: Any) -> None:
        super().__init__(config, layer_param_names)
        scaling = config.activation_quant_key.scale
        self.static, self.block = scaling.static, tuple(scaling.group_shape) == _BLOCK
        if self.block:
            self.quant_fp8 = QuantFP8(False, scaling.group_shape, column_major_scales=True, use_ue8m0=False)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        objection = _scheme_objection(config) or e4m3_linear_objection(config.weight_shape[1])
        return objection is None, objection

    def input_quant_key(self) -> Any:
        """Lets vLLM's own fused kernels quantize for this one."""
        return self.config.activation_quant_key

    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def operands(self, layer: Any) -> E4m3Linear:
        """Read from the layer at each call, since reloading replaces its tensors."""
        weight_scale = getattr(layer, "weight_scale_inv", None) if self.block else None
        if weight_scale is None:
            weight_scale = layer.weight_scale
        weight = layer.weight.data if self.block else layer.weight.data.t()
        input_scale = layer.input_scale.data if self.static else None
        dtype = self.config.input_dtype
        return E4m3Linear(weight, weight_scale.data.float(), input_scale, self.block, dtype, self.after_gemm)

    def activations(self, layer: Any, x: Any) -> Tensor | Quantized:
        if isinstance(x, Quantized):
            return x
        if isinstance(x, QuantizedActivation):
            return Quantized(x.data, layer.input_scale.data if self.static else x.scale)
        bound = getattr(layer, "input_scale_ub", None)
        # The compiler and vLLM's passes fuse vLLM's quantizer with the norm or the all-reduce before it, and not ours.
        fusable = torch.compiler.is_compiling() and not (self.block and x.shape[-1] % 128)
        if bound is None and not fusable:
            return x  # type: ignore[no-any-return]
        rows = x.contiguous().view(-1, x.shape[-1])
        values, scale = self.quant_fp8(rows, layer.input_scale if self.static else None, bound)
        return Quantized(values.view(x.shape), layer.input_scale.data if self.static else scale)

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        return self.operands(layer).linear(self.activations(layer, x), bias)

    def apply_scaled_mm(
        self, *, A: Tensor, B: Tensor, out_dtype: Any, As: Tensor, Bs: Tensor, bias: Tensor | None, output_shape: Any
    ) -> Tensor:
        return scaled_linear(A, B.t(), As, Bs, bias, out_dtype=out_dtype).view(output_shape)


def kernels_in(layer: Any) -> Iterator[Any]:
    """What the layer's method and scheme hold, which includes its kernel. One method may wrap another."""
    method = getattr(layer, "quant_method", None)
    for holder in method, getattr(method, "quant_method", None), getattr(layer, "scheme", None):
        yield from getattr(holder, "__dict__", {}).values()


def kernel_of(layer: Any) -> Kernel | None:
    return next((found for found in kernels_in(layer) if isinstance(found, Kernel)), None)


class _Untouchable(Tensor):
    """Passes for a tensor, but any operation on it raises."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("this tensor may only be handed on")


def method_objection(layer: Any, kernel: Kernel) -> str | None:
    """Why the layer's method is more than a call of its kernel, as when it rotates the input first."""
    given, product = _Untouchable(), _Untouchable()
    expected = layer, given, layer.bias

    def apply_weights(layer: Any, x: Any, bias: Any = None) -> object:
        return product if all(a is b for a, b in zip((layer, x, bias), expected, strict=True)) else None

    if getattr(layer, "input_scale_ub", None) is not None:
        return "the input's scale has a bound"
    with replaced(kernel, "apply_weights", apply_weights), suppress(Exception):
        if layer.quant_method.apply(*expected) is product:
            return None
    return f"{type(layer.quant_method).__name__} does more than multiply"


def fp8_objection(config: VllmConfig) -> str | None:
    if envs.VLLM_BATCH_INVARIANT:  # vLLM's FP8 methods then go round their kernel.
        return "FP8 with VLLM_BATCH_INVARIANT"
    if maps_weights(config):
        return "the weights are shared with another process"
    named = getattr(config.kernel_config, "linear_backend_per_quant", None) or {}
    if backends := {named.get(scheme) for scheme in ("fp8_w8a8", "fp8_block_w8a8")} - {None, "auto"}:
        return f"{' and '.join(sorted(map(str, backends)))} was asked for"
    return e4m3_objection(tuple(current_platform.get_device_capability()))


def _scheme_objection(config: Any) -> str | None:
    x, weight = config.activation_quant_key, config.weight_quant_key
    plain = all(key.dtype == torch.float8_e4m3fn and key.scale.dtype == torch.float32 for key in (x, weight))
    plain &= not getattr(config, "activation_scale_ue8m0", False)
    group = tuple(x.scale.group_shape)
    known = tuple(weight.scale.group_shape) in _WEIGHT_GROUPS.get(group, ()) and x.scale.static == (group == _TENSOR)
    return None if plain and known else "another scheme"


@contextmanager
def selecting_fp8_kernel() -> Iterator[None]:
    """Give `Kernel` to each FP8 layer built inside this context that it can serve.

    vLLM's `register_linear_kernel` would put it last in line, where it is never reached.
    """
    if missing := sorted(Kernel.__abstractmethods__):  # Later, this would stop the start.
        raise TypeError(f"{_Base.__name__} needs {', '.join(missing)}")
    stock_choose = kernels.choose_scaled_mm_linear_kernel
    # vLLM asks the same question for int8, and for FP8 weights with 16-bit activations.
    fp8_lists = kernels._POSSIBLE_FP8_KERNELS, kernels._POSSIBLE_FP8_BLOCK_KERNELS

    def choose(config: Any, possible_kernels: Any, *args: Any, **kwargs: Any) -> type:
        ours = possible_kernels in fp8_lists and not kwargs.get("force_kernel") and Kernel.can_implement(config)[0]
        return Kernel if ours else stock_choose(config, possible_kernels, *args, **kwargs)

    with replaced(kernels, "choose_scaled_mm_linear_kernel", choose):
        yield
