"""Reads from a layer of vLLM's what its experts are: their format, sizes and activation."""

from typing import Any

from vllm import envs

from fastbackend.engines.experts import Experts, formats
from fastbackend.engines.four_bit.layers import class_path

_QUANTIZED = "vllm.model_executor.layers.quantization"
_COMPRESSED = f"{_QUANTIZED}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_GPT_OSS = f"{_QUANTIZED}.mxfp4:GptOssMxfp4MoEMethod"
_COMPRESSED_MXFP4 = formats.MXFP4._replace(weight="weight_packed")
_ONLINE = {
    f"{_QUANTIZED}.online.fp8:Fp8PerTensorOnlineMoEMethod": formats.FP8,
    f"{_QUANTIZED}.online.fp8:Fp8PtpcOnlineMoEMethod": formats.FP8,
    f"{_QUANTIZED}.online.fp8:Fp8PerBlockOnlineMoEMethod": formats.FP8_INVERSE,
}
# Only these very classes: a subclass could read other tensors.
_METHODS = _ONLINE | {
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod": formats.PLAIN,
    f"{_QUANTIZED}.fp8:Fp8MoEMethod": formats.FP8,
    f"{_QUANTIZED}.modelopt:ModelOptFp8MoEMethod": formats.FP8,
    f"{_COMPRESSED}_w8a8_fp8:CompressedTensorsW8A8Fp8MoEMethod": formats.FP8,
    _GPT_OSS: formats.MXFP4,
    f"{_COMPRESSED}_w4a4_mxfp4:CompressedTensorsW4A4Mxfp4MoEMethod": _COMPRESSED_MXFP4,
    f"{_QUANTIZED}.mxfp4:PackedMxfp4MoEMethod": _COMPRESSED_MXFP4,
    f"{_QUANTIZED}.auto_awq:AutoAWQMoEMethod": formats.AWQ,
    # vLLM refuses GPTQ with zero points as it reads the model's config.
    f"{_QUANTIZED}.auto_gptq:AutoGPTQMoEMethod": formats.SYMMETRIC_GPTQ,
    # Later releases have only the first of these two.
    f"{_COMPRESSED}_wna16:CompressedTensorsWNA16MoEMethod": formats.COMPRESSED_INT4,
    f"{_COMPRESSED}_wna16_marlin:CompressedTensorsWNA16MarlinMoEMethod": formats.COMPRESSED_INT4,
}
_INPUT_VARIABLES = "VLLM_MARLIN_INPUT_DTYPE", "VLLM_HUMMING_INPUT_QUANT_CONFIG"
# Each of these is unset, or has the value that gpt-oss's activation has built in.
_SWIGLUOAI = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}


def is_online(method: Any) -> bool:
    """Whether it rounds 16-bit weights as they load, so that its parameters are not yet what they will be."""
    return bool(getattr(method, "uses_meta_device", False))


def describe(layer: Any) -> Experts | str:
    """Or the objection."""
    method, config = layer.quant_method, layer.moe_config
    stored = _METHODS.get(class_path(method))
    if stored is None or getattr(method, "requantization_source", None) is not None:
        return f"run by {type(method).__name__}"
    if hasattr(layer, "w13_weight_scale_inv"):
        stored = formats.FP8_INVERSE
    if stored is formats.COMPRESSED_INT4 and layer.w13_weight_packed.is_transposed:
        stored = formats.TRANSPOSED_COMPRESSED_INT4

    activation = layer.activation.value
    usual = _SWIGLUOAI if activation == "swigluoai" else {}
    if any(getattr(layer, name) not in (None, usual.get(name)) for name in _SWIGLUOAI):
        return "the activation has a clamp or a slope of its own"
    if config.intermediate_size_per_partition_unpadded * config.tp_size != config.intermediate_size:
        return "the model pads them"
    if stored.read_codes and any(getattr(envs, name, None) for name in _INPUT_VARIABLES):
        return "quantized inputs were asked for"
    settings = getattr(method, "quant_config", method)
    group = (settings.group_size or -1) if stored.kind == "INT4" else -1
    ordered = getattr(getattr(method, "weight_quant", None), "actorder", None) in ("group", "dynamic")
    if group > 0 and (ordered or getattr(settings, "desc_act", False)):
        return "act-order has reordered the input channels"
    return Experts(
        stored,
        layer.local_num_experts,
        *_sizes(layer),
        config.experts_per_token,
        layer.params_dtype,
        activation,
        interleaved=activation == "swigluoai",
        weight_input=layer.apply_router_weight_on_input,
        group_size=group,
    )


def _sizes(layer: Any) -> tuple[int, int]:
    """H and I of what this rank loads."""
    method, config = layer.quant_method, layer.moe_config
    if is_online(method):  # It pads to whole blocks, and fills the padding.
        return layer.hidden_size, layer.intermediate_size_per_partition
    if class_path(method) != _GPT_OSS:
        return config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    # Ranks get whole blocks of 32, and the last what is left. If that is none, every rank must object.
    share = -(-config.intermediate_size // (32 * config.tp_size)) * 32
    last = config.intermediate_size - share * (config.tp_size - 1)
    return config.hidden_dim_unpadded, last if last <= 0 or config.tp_rank == config.tp_size - 1 else share
