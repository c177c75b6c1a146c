"""Reads from a layer of SGLang's what its experts are: their format, sizes and activation."""

from typing import Any

from fastbackend.engines.experts import Experts, formats
from fastbackend.engines.four_bit.layers import class_path

_HOME = "sglang.srt.layers.quantization"
_FP8 = f"{_HOME}.fp8:Fp8MoEMethod"
_COMPRESSED = f"{_HOME}.compressed_tensors.schemes.compressed_tensors"
# By a layer's scheme, or else its method, and only these very classes: a subclass could read other tensors.
_FORMATS = {
    f"{_HOME}.unquant:UnquantizedFusedMoEMethod": formats.PLAIN,
    _FP8: formats.FP8,
    f"{_HOME}.modelopt_quant:ModelOptFp8MoEMethod": formats.FP8,
    f"{_COMPRESSED}_w8a8_fp8_moe:CompressedTensorsW8A8Fp8MoE": formats.FP8,
    f"{_HOME}.mxfp4:Mxfp4MoEMethod": formats.MXFP4,
    f"{_HOME}.awq.schemes.awq_moe:AWQMoEScheme": formats.AWQ,
    f"{_HOME}.gptq.schemes.gptq_moe:GPTQMarlinMoEScheme": formats.SYMMETRIC_GPTQ,
    f"{_COMPRESSED}_wNa16_moe:CompressedTensorsWNA16MoE": formats.TRANSPOSED_COMPRESSED_INT4,
    f"{_COMPRESSED}_wNa16_moe:CompressedTensorsWNA16TritonMoE": formats.TRANSPOSED_COMPRESSED_INT4,
}
_OTHER_FP8_SCHEMES = "use_marlin", "use_mxfp8", "is_fp4_expert"
_GPT_OSS_GATE = 1.702, 7  # its slope and its clamp
_MX_GROUP = 32


def worker_of(layer: Any) -> Any:
    """The layer's method or its scheme, whichever has the settings and multiplies."""
    return getattr(layer, "scheme", None) or layer.quant_method


def rounds_at_load(layer: Any) -> bool:
    """Whether stock code turns 16-bit weights into FP8, so that the parameters are not yet what they will be."""
    return class_path(layer.quant_method) == _FP8 and not layer.quant_method.quant_config.is_checkpoint_fp8_serialized


def describe(layer: Any) -> Experts | str:
    """Or the objection. With gpt-oss's activation, rows of gate and up alternate."""
    worker, config = worker_of(layer), layer.moe_runner_config
    if (stored := _FORMATS.get(class_path(worker))) is None:
        return f"run by {type(worker).__name__}"
    if stored is formats.FP8 and any(getattr(worker, name, False) for name in _OTHER_FP8_SCHEMES):
        return "another FP8 scheme"
    if hasattr(layer, "w13_weight_scale_inv"):
        stored = formats.FP8_INVERSE

    gate = config.gemm1_alpha, config.gemm1_clamp_limit
    gpt_oss = config.activation == "silu" and gate == _GPT_OSS_GATE and config.gate_up_interleaved
    if not config.is_gated:
        return "the experts have no gate"
    if (gate != (None, None) and not gpt_oss) or config.swiglu_limit or getattr(config, "gemm1_beta", None):
        return "the activation has a clamp or a slope of its own"
    if config.no_combine:
        return "the model sums the experts' outputs itself"
    scaled = config.routed_scaling_factor not in (None, 1)
    if scaled and (config.apply_router_weight_on_input or layer.should_fuse_routed_scaling_factor_in_topk):
        return "the model applies its scaling factor in another way"

    inner, group = layer.intermediate_size_per_partition, -1
    if stored is formats.MXFP4 and gpt_oss:
        inner = -(-inner // _MX_GROUP) * _MX_GROUP  # Ranks get whole groups, and the last is filled with zeros.
    elif stored.kind == "INT4":
        settings = worker if hasattr(worker, "actorder") else worker.quant_config
        group = settings.group_size or -1
        ordered = getattr(settings, "actorder", None) in ("group", "dynamic") or getattr(settings, "desc_act", False)
        if group > 0 and ordered:
            return "act-order has reordered the input channels"
        if group > 0 and getattr(layer, f"w2_{stored.scale}").shape[1] * group > inner:
            return "each rank has room for the scales of all"
        if not (getattr(settings, "is_sym", True) and getattr(settings, "sym", True)):
            return "only AWQ's zero points are served"  # SGLang does not load the others as checkpoints store them.
    return Experts(
        stored,
        layer.num_local_experts,
        layer.hidden_size,
        inner,
        layer.top_k or 1,  # Llama 4 does not say in earlier releases.
        layer.params_dtype,
        "swigluoai" if gpt_oss else config.activation,
        interleaved=gpt_oss,
        weight_input=config.apply_router_weight_on_input,
        group_size=group,
        bias_name="weight_bias",
    )
