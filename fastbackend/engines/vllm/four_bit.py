"""Runs the linear layers of vLLM's 4-bit models on `linear`, with packed weights."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearMethodBase,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.platforms import current_platform

from fastbackend.engines.four_bit import formats
from fastbackend.engines.four_bit.layers import (
    FourBitMethod,
    Verdict,
    after_building,
    class_path,
    layer_objection,
    loader_objection,
)
from fastbackend.engines.held import move_into
from fastbackend.engines.hooks import objection_of
from fastbackend.engines.support import four_bit_objection
from fastbackend.engines.vllm.versions import maps_weights

# Only these very classes: a subclass could rotate the input, or read other tensors.
_MODELOPT = "vllm.model_executor.layers.quantization.modelopt"
_METHODS = {
    "vllm.model_executor.layers.quantization.auto_awq:AutoAWQLinearMethod": formats.AWQ,
    "vllm.model_executor.layers.quantization.auto_awq:AutoAWQMarlinLinearMethod": formats.AWQ,
    # vLLM refuses GPTQ with zero points as it reads the model's config.
    "vllm.model_executor.layers.quantization.auto_gptq:AutoGPTQLinearMethod": formats.SYMMETRIC_GPTQ,
    # Later releases have the third in place of the first two.
    f"{_MODELOPT}:ModelOptNvFp4LinearMethod": formats.MODELOPT_NVFP4,
    f"{_MODELOPT}:ModelOptNvFp4W4A16LinearMethod": formats.MODELOPT_NVFP4,
    f"{_MODELOPT}:ModelOptLinearMethod": formats.MODELOPT_NVFP4,
}
_MODELOPT_PLAIN = f"{_MODELOPT}:FormatScheme", f"{_MODELOPT}:_DropInputScale"
_COMPRESSED = (
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors:CompressedTensorsLinearMethod"
)
_SCHEMES = {
    "vllm.model_executor.layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16"
    ":CompressedTensorsWNA16": formats.COMPRESSED_INT4,
    "vllm.model_executor.layers.quantization.compressed_tensors.schemes.compressed_tensors_w4a4_mxfp4"
    ":CompressedTensorsW4A4Mxfp4": formats.MXFP4,
    "vllm.model_executor.layers.quantization.compressed_tensors.schemes.compressed_tensors_w4a4_nvfp4"
    ":CompressedTensorsW4A4Fp4": formats.COMPRESSED_NVFP4,
}
# It calls the method inside it between its rotations.
_ROTATING = (
    "vllm.model_executor.layers.quantization.compressed_tensors.transform.linear:CompressedTensorsLinearTransformMethod"
)
# How the names begin of the FP4 kernels that leave a Hopper's inputs in 16 bits.
_WEIGHT_ONLY = "Marlin", "Humming"
_BACKEND_KEYS = "mixed_precision", "mxfp4", "nvfp4_w4a16", "nvfp4_w4a4"
_INPUT_VARIABLES = "VLLM_MARLIN_INPUT_DTYPE", "VLLM_HUMMING_INPUT_QUANT_CONFIG"


class FourBitLinearMethod(FourBitMethod, LinearMethodBase):
    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "packed_data"):  # A reload in place, under graphs that hold these addresses.
            packed = self.stored.pack(layer)
            layer.packed_data.data.copy_(packed.data)
            layer.packed_extra.data.copy_(packed.extra)
        else:
            self.hold_packed(layer)
            given = (
                getattr(layer, name, None) for name in (self.stored.codes, self.stored.scales, *self.stored.others)
            )
            move_into(layer.packed_data, [tensor for tensor in given if tensor is not None and tensor.dim() == 2])


def engine_objection(config: VllmConfig) -> str | None:
    """Beyond what keeps all of this engine's linear layers stock."""
    if maps_weights(config):
        return "the weights are shared with another process"
    named = getattr(config.kernel_config, "linear_backend_per_quant", None) or {}
    if backends := {named.get(key) for key in _BACKEND_KEYS} - {None, "auto"}:
        return f"{' and '.join(sorted(map(str, backends)))} was asked for"
    overrides = getattr(getattr(config.model_config, "quantization_config", None), "linear", None)
    if getattr(overrides, "activation", None) or any(getattr(envs, name, None) for name in _INPUT_VARIABLES):
        return "quantized inputs were asked for"
    loads = config.load_config, getattr(config.speculative_config, "draft_load_config", None)
    by_loader = (loader_objection(load.load_format) for load in loads if load)
    return four_bit_objection(tuple(current_platform.get_device_capability())) or next(filter(None, by_loader), None)


def claiming(config: VllmConfig, objection: str | None) -> AbstractContextManager[None]:
    """Give `FourBitLinearMethod` to each 4-bit layer built inside this context that it can serve."""
    claim = partial(_claim, objection or objection_of(engine_objection, config))
    return after_building((ColumnParallelLinear, RowParallelLinear, ReplicatedLinear), claim)


def _claim(objection: str | None, layer: Any) -> None:
    owner = layer.quant_method if class_path(layer.quant_method) == _ROTATING else layer
    method = owner.quant_method
    if class_path(method) == _COMPRESSED:
        stored, worker = _SCHEMES.get(class_path(layer.scheme)), layer.scheme
    else:
        stored, worker = _METHODS.get(class_path(method)), method
    if stored is None or (stored is formats.MODELOPT_NVFP4 and not hasattr(layer, "weight_scale_2")):
        return
    objection = objection or objection_of(_layer_objection, layer, stored, method, worker)
    layer.four_bit = Verdict(stored.kind, objection)
    if objection is None:
        owner.quant_method = FourBitLinearMethod(stored)
        vars(layer).pop("scheme", None)  # vLLM would name its kernel in the log.


def _layer_objection(layer: Any, stored: formats.Format, method: Any, worker: Any) -> str | None:
    """`worker` is the method or its scheme, whichever has the settings and the kernel."""
    if {"apply", "apply_weights", "process_weights_after_loading"} & (vars(method).keys() | vars(worker).keys()):
        return "another plugin has replaced the layer's method"
    if hasattr(method, "fmt") and class_path(method.fmt) not in _MODELOPT_PLAIN:
        return f"run by {type(method.fmt).__name__}"
    if stored.kind == "FP4" and not type(worker.kernel).__name__.startswith(_WEIGHT_ONLY):
        return f"run by {type(worker.kernel).__name__}"
    return layer_objection(layer, stored, getattr(worker, "quant_config", worker))
