"""Runs the linear layers of SGLang's 4-bit models on `linear`, with packed weights."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from torch import Tensor, nn

from fastbackend import linear
from fastbackend.engines.four_bit import formats
from fastbackend.engines.four_bit.layers import (
    FourBitMethod,
    Verdict,
    after_building,
    class_path,
    layer_objection,
    loader_objection,
)
from fastbackend.engines.held import packed_weight
from fastbackend.engines.hooks import objection_of
from fastbackend.engines.parts import DISABLE
from fastbackend.engines.sglang.methods import is_stock
from fastbackend.engines.sglang.versions import resolved
from fastbackend.engines.support import four_bit_objection

# In later releases the first two do not call the constructor of their base.
_LAYERS = MergedColumnParallelLinear, QKVParallelLinear, ColumnParallelLinear, RowParallelLinear, ReplicatedLinear
_AWQ = "sglang.srt.layers.quantization.awq.awq:AWQLinearMethod"
_COMPRESSED = "sglang.srt.layers.quantization.compressed_tensors.compressed_tensors:CompressedTensorsLinearMethod"
_SCHEMES = "sglang.srt.layers.quantization.compressed_tensors.schemes"
_NO_SCHEME = class_path(None)
# By a layer's method and scheme, and only these very classes: a subclass could read other tensors.
_FORMATS = {
    (_AWQ, "sglang.srt.layers.quantization.awq.schemes.awq_linear:AWQLinearScheme"): formats.AWQ,
    (_AWQ, "sglang.srt.layers.quantization.awq.schemes.awq_marlin:AWQMarlinLinearScheme"): formats.AWQ,
    (
        "sglang.srt.layers.quantization.gptq.gptq:GPTQMarlinLinearMethod",
        "sglang.srt.layers.quantization.gptq.schemes.gptq_marlin:GPTQMarlinLinearScheme",
    ): formats.SYMMETRIC_GPTQ,
    (
        "sglang.srt.layers.quantization.gptq.gptq:GPTQLinearMethod",
        "sglang.srt.layers.quantization.gptq.schemes.gptq_linear:GPTQLinearScheme",
    ): formats.GPTQ_V1,
    (
        _COMPRESSED,
        "sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16:CompressedTensorsWNA16",
    ): formats.COMPRESSED_INT4,
    ("sglang.srt.layers.quantization.modelopt_quant:ModelOptFp4LinearMethod", _NO_SCHEME): formats.MODELOPT_NVFP4,
    ("sglang.srt.layers.quantization.modelopt_quant:ModelOptNvFp4A16LinearMethod", _NO_SCHEME): formats.MODELOPT_NVFP4,
    # Only later releases have these two.
    (_COMPRESSED, f"{_SCHEMES}.compressed_tensors_w4a16_mxfp4:CompressedTensorsW4A16Mxfp4"): formats.MXFP4,
    (_COMPRESSED, f"{_SCHEMES}.compressed_tensors_w4a16_nvfp4:CompressedTensorsW4A16Fp4"): formats.COMPRESSED_NVFP4,
}
_NO_UPDATES = f"fastbackend has repacked the 4-bit weights, which cannot be updated: restart, or set {DISABLE}=linear"


class FourBitLinearMethod(FourBitMethod, LinearMethodBase):
    def apply_into(self, layer: Any, x: Tensor, output: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = packed_weight(layer)
        return linear(x.contiguous(), weight, bias, out=output, constant_weight=True, after_gemm=self.after_gemm)

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "packed_data"):  # after an update of other layers
            return
        self.hold_packed(layer)
        # Each call outside a graph reads them, and a module finds its parameters only after the usual look-up fails.
        vars(layer).update(packed_data=layer.packed_data, packed_extra=layer.packed_extra)
        # An update may bring any part of a layer, and need not ask for packing. Models still read names and dtypes.
        layer._derived_weight_cache_error = _NO_UPDATES
        for name in self.stored.codes, self.stored.scales, *self.stored.others:
            if (loaded := getattr(layer, name, None)) is not None:
                emptied: Any = nn.Parameter(loaded.data.new_empty(0, 0), requires_grad=False)
                emptied.weight_loader = _refuse_update
                setattr(layer, name, emptied)


def _refuse_update(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(_NO_UPDATES)


def claiming(runner: Any, capability: tuple[int, int], objection: str | None) -> AbstractContextManager[None]:
    """Give `FourBitLinearMethod` to each 4-bit layer built inside this context that it can serve."""
    objection = objection or four_bit_objection(capability) or objection_of(_engine_objection, runner)
    return after_building(_LAYERS, partial(_claim, objection))


def _engine_objection(runner: Any) -> str | None:
    settings = resolved(runner.server_args)
    if getattr(settings, "weight_cache_mode", "off") != "off":
        return "the weights are shared with another process"
    if (backend := settings.fp4_gemm_runner_backend) != "auto":
        return f"--fp4-gemm-backend {backend} was asked for"
    draft_format = settings.speculative_draft_load_format if runner.is_draft_worker else None
    return loader_objection(draft_format or settings.load_format)


def _claim(objection: str | None, layer: Any) -> None:
    method, scheme = layer.quant_method, getattr(layer, "scheme", None)
    if (stored := _FORMATS.get((class_path(method), class_path(scheme)))) is None:
        return
    if stored is formats.GPTQ_V1 and getattr(scheme, "use_v2_format", False):
        stored = formats.GPTQ_V2
    objection = objection or objection_of(_layer_objection, layer, stored, method, scheme or method)
    layer.four_bit = Verdict(stored.kind, objection)
    if objection is None:
        layer.quant_method = FourBitLinearMethod(stored)
        layer.quant_method.quant_config = method.quant_config  # Models ask it for the format's name.


def _layer_objection(layer: Any, stored: formats.Format, method: Any, worker: Any) -> str | None:
    """`worker` is the method or its scheme, whichever has the settings."""
    if not all(is_stock(part, "apply", "apply_weights", "process_weights_after_loading") for part in (method, worker)):
        return "another plugin has changed its method"
    return layer_objection(layer, stored, getattr(worker, "quant_config", worker))
